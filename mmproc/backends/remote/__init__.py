"""Answers rows with any server that speaks OpenAI's Chat Completions API. Nothing here imports torch."""
