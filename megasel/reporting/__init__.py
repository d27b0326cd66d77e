"""All that megasel shows: the console, the metrics file, TensorBoard, plots and plan reports."""
