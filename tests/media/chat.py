def ask(*sources, kind="image", **options):
    """One user turn that holds these images or videos."""
    parts = [{"type": kind, kind: source, **options} for source in sources]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}]
