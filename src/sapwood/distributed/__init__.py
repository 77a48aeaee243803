"""Tables and boosters on the workers of a Dask cluster. Dask is imported only once it is needed."""
