"""Plots and widgets. They read a study and never run a model themselves."""
