"""The `mmproc` command."""
