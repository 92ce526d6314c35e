"""What is known of a model before its weights are loaded: its files, its shape and its fingerprint."""
