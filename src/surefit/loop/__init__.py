"""The one place that wraps Keras's calls and callback events, and hands them to a chain of features."""
