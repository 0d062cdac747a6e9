"""The `trident-kubernetes` worker."""

from typing import Any

from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun
from prefect_kubernetes.worker import KubernetesWorker

from prefect_blocks import compat
from prefect_blocks.deployments.launches import RunLaunch
from prefect_blocks.workers.base import SizingWorker
from trident_flows.advisor.containers import GPU_RESOURCE
from trident_flows.advisor.pod_ending import end_record
from trident_flows.model.records import Attempt, Status

ATTEMPT_LABEL = "trident-flows/attempt"


class TridentKubernetesWorker(SizingWorker, KubernetesWorker):  # type: ignore[misc]
    type = "trident-kubernetes"
    _display_name = "Kubernetes, sized by Trident"
    _description = "Runs each flow run as a Kubernetes Job that is sized from its history."

    @classmethod
    def get_default_base_job_template(cls) -> dict[str, Any]:
        template = super().get_default_base_job_template()
        pod = template["job_configuration"]["job_manifest"]["spec"]["template"]["spec"]
        pod |= {"nodeSelector": "{{ node_selector }}", "tolerations": "{{ tolerations }}"}
        pod["containers"][0]["resources"]["limits"][GPU_RESOURCE] = "{{ gpus }}"
        template["variables"]["properties"] |= {
            "gpus": {"title": "GPUs", "type": "integer", "minimum": 0},
            "node_selector": {"title": "Node Selector", "type": "object"},
            "tolerations": {"title": "Tolerations", "type": "array"},
        }
        return template

    async def run_sized(
        self, flow_run: FlowRun, configuration: Any, task_status: Any, launch: RunLaunch
    ) -> Any:
        metadata = configuration.job_manifest["spec"]["template"].setdefault("metadata", {})
        metadata.setdefault("labels", {})[ATTEMPT_LABEL] = launch.attempt.id
        return await super().run_sized(flow_run, configuration, task_status, launch)

    async def inspect(self, run: FlowRun, attempt: Attempt) -> Attempt | None:
        async with get_client() as client:  # The worker's own is closed as it stops.
            configuration = await self.job_configuration.resolve_for_flow_run(
                run.model_copy(deep=True),
                client=client,
                work_pool=self.work_pool.model_copy(deep=True),
                worker_name=self.name,
            )
        pods = await compat.list_pods(self, configuration, f"{ATTEMPT_LABEL}={attempt.id}")
        endings = [
            end_record(attempt, pod, pod["spec"]["containers"][0]["name"], attempt.time)
            for pod in pods
        ]
        # Where Kubernetes retries the job, one attempt has several pods.
        ooms = [ended for ended in endings if ended and ended.status is Status.OOM]
        return next(iter(ooms or endings), None) if ooms or all(endings) else None
