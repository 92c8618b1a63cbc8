"""All Ray code: start-up, placement, the actors, and the driver's and the profiler's handles on them."""
