"""What callers and back ends share: generation options, results, answer formats and OpenAI's shapes."""
