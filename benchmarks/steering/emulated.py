"""Steering beside the best static allocation and Ray's autoscaler, on real Ray. An emulation.

    python benchmarks/steering/emulated.py [WORKLOAD...] [--runs 3]

Each run has a new Ray cluster. Trident starts with no history, except as `trident-again`.
"""

import argparse
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workloads
from workloads import WORKLOADS

sys.path.insert(0, str(Path(__file__).parents[2] / "dags_examples"))
from local_ray import quiet_ray

POLICIES = ("static", "ray", "trident")


def run_once(name, policy, folder):
    import ray
    import ray.data

    from trident_flows.ray_data import adapt

    phases, kills, statuses = WORKLOADS[name], folder / f"kills-{policy}", []
    ray.cloudpickle.register_pickle_by_value(workloads)
    ray.init(
        address="local",
        num_cpus=workloads.CPUS,
        num_gpus=workloads.GPUS,
        object_store_memory=workloads.STORE_BYTES,
        include_dashboard=False,
        logging_level=logging.ERROR,
    )
    ray.data.DataContext.get_current().enable_progress_bars = False
    dataset = workloads.pipeline(phases, policy, str(kills))
    began, first, ids = time.monotonic(), None, []
    if policy.startswith("trident"):
        tune = (
            {"Second": {"batch_size": workloads.BATCHES}} if workloads.is_batched(phases) else None
        )
        dataset = adapt(dataset, tune=tune, watch=statuses.append)
    for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
        first, last = first or time.monotonic(), time.monotonic()
        ids += batch["id"].tolist()
    assert len(set(ids)) == len(ids) == sum(phase.blocks * phase.rows for phase in phases)
    ray.shutdown()
    found = {"wall": last - began, "after_first": last - first}
    found["kills"] = kills.read_text().splitlines() if kills.exists() else []
    if statuses:
        early = next(status for status in statuses if status["seconds"] > 20)
        found |= {
            "cpu": statuses[-1]["controller_cpu_s"] / found["wall"],
            "later_cpu": (statuses[-1]["controller_cpu_s"] - early["controller_cpu_s"])
            / (statuses[-1]["seconds"] - early["seconds"]),
            "error": capacity_error(phases, statuses),
            "decisions": statuses[-1]["decisions"],
        }
    return found


def capacity_error(phases, statuses):
    """Each estimate, against the time that the stage sleeps in the phase that it has reached."""
    errors = []
    for status in statuses:
        for stage in status["stages"][1:]:
            rows, estimate = stage["rows"], stage["replica_rows_per_second"]
            for phase in phases:
                if estimate and 0 < rows < phase.blocks * phase.rows:
                    batch = stage["settings"].get("batch_size", phase.rows)
                    seconds = phase.first_s if stage["name"] == "First" else phase.second_s(batch)
                    errors.append(abs(phase.rows / estimate / seconds - 1))
                rows -= phase.blocks * phase.rows
    return statistics.fmean(errors)


def in_new_process(name, policy, folder):
    command = [sys.executable, __file__, name, "--one", policy, "--folder", folder]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr[-4000:])
    return json.loads(done.stdout.splitlines()[-1])


def summarise(name, results):
    phases = WORKLOADS[name]
    optimum = workloads.optimum_s(phases)
    print(f"{name}: optimum {optimum:.0f} s, best static {workloads.best_static(phases)[2]:.0f} s")
    for policy, runs in results.items():
        walls, later = ([run[key] for run in runs] for key in ("wall", "after_first"))
        line = (
            f"  {policy}: {statistics.median(walls):.0f} s ({min(walls):.0f} to {max(walls):.0f}), "
            f"after first output {statistics.median(later):.0f} s, "
            f"{optimum / statistics.median(later):.0%} of the optimum, "
            f"OOM kills {[len(run['kills']) for run in runs]}"
        )
        if "cpu" in runs[0]:
            cpu, steady, error = (
                statistics.median(r[k] for r in runs) for k in ("cpu", "later_cpu", "error")
            )
            line += f", controller {cpu:.1%} of a core ({steady:.1%} after 20 s), error {error:.1%}"
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--policies", nargs="+", default=POLICIES)
    parser.add_argument("--verbose", action="store_true", help="print each run's decisions")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        os.environ["TRIDENT_DB"] = str(args.folder / "history.db")
        with quiet_ray():
            print(json.dumps(run_once(args.workloads[0], args.one, args.folder)))
        return
    for name in args.workloads:
        results = {policy: [] for policy in args.policies}
        for _ in range(args.runs):
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                for policy, runs in results.items():
                    runs.append(in_new_process(name, policy, folder))
                    decisions = runs[-1].pop("decisions", [])
                    print(name, policy, json.dumps(runs[-1]), file=sys.stderr)
                    for each in decisions if args.verbose else ():
                        print(f"  {each['at']:5.1f} {each['text']}", file=sys.stderr)
        summarise(name, results)


if __name__ == "__main__":
    main()
