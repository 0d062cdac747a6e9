"""All that we rely on in Airflow beyond its public interface. The tests hold Airflow to each.

One module for each side: `dags` as they are parsed, a `task` as it runs, the `scheduler`, and the
`api` server.
"""
