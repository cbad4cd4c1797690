"""The tuner's widgets. They read a study and never run a model themselves."""
