"""A pod for each input, sized and sent to the smallest node pool that fits.

Build the image with Trident in it. Without `trident run`, the cluster's metrics are used.
"""

from airflow.sdk import dag

from airflow_provider.operators import TridentKubernetesPodOperator

PROGRAM = "import sys; data = b'x' * int(sys.argv[1])"


@dag
def pods():
    TridentKubernetesPodOperator.partial(
        task_id="convert",
        image="converter:1",
        cmds=["trident", "run", "--", "python", "-c", PROGRAM],
        get_logs=False,
        memory="2Gi",
        retries=2,
        node_pools=[
            {"name": "small", "cpus": 2, "memory": "256Mi", "node_selector": {"pool": "small"}},
            {"name": "large", "cpus": 8, "memory": "30Gi", "node_selector": {"pool": "large"}},
        ],
    ).expand_kwargs(
        [{"arguments": [str(size)], "input_size": size} for size in (5 * 10**7, 4 * 10**8)]
    )


pods()
