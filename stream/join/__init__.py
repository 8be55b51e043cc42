"""From events to trials. It knows nothing of models, and has no I/O and no clock."""
