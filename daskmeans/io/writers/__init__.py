"""One module per output format, each with ``check_output`` and ``write_output``, and the parts that they share."""
