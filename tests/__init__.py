"""mmproc's tests."""
