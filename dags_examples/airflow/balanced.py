"""Two thousand items, more than Airflow would map, in a few chunks."""

from airflow.sdk import dag, task

from airflow_provider.operators import TridentBalancedGroup


@dag
def balanced():
    @task
    def list_numbers():
        return list(range(2000))

    @task(retries=1)
    def power(number, exponent):
        return number**exponent

    @task
    def total(powers):
        return sum(powers)

    total(TridentBalancedGroup(power, list_numbers(), op_kwargs={"exponent": 2}).output)


balanced()
