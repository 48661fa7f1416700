"""Speed targets, each measured beside its rival in one run: ``make bench``, or ``make bench ARGS="NAME ..."``."""
