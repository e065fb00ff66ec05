"""Sound quantised models, which must be `close`, and bugs in them, which must be the only cause."""
