"""What the two pipelines share: their arguments, a Ray to run on, and their output."""

import argparse
import logging
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from local_ray import quiet_ray


def find(folder, suffixes):
    found = (path for path in folder.rglob("*") if path.suffix.lower() in suffixes)
    return sorted(str(path.resolve()) for path in found if path.is_file())


def start_ray(address="local"):
    import ray
    import ray.data

    options = {"include_dashboard": False, "object_store_memory": 256 * 2**20}
    # A pool and the tasks that feed it each need a core, if only a logical one.
    options |= {"num_cpus": max(2, len(os.sched_getaffinity(0)))} if sys.platform == "linux" else {}
    ray.init(address, logging_level=logging.ERROR, **(options if address == "local" else {}))
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    return ray.cluster_resources().get("GPU", 0)


def main(description, suffixes, make_samples, pipeline):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", nargs="?", type=Path, help="by default, samples are made")
    parser.add_argument("--output", type=Path, help="a Parquet file for the embeddings")
    parser.add_argument("--address", default="local", help="of a Ray cluster that sees the folder")
    args = parser.parse_args()
    with ExitStack() as stack:
        if args.address == "local":
            # Ray gets a home of its own, and history must not vanish with it.
            os.environ.setdefault("TRIDENT_DB", str(Path(".demo", "ray-data.db").resolve()))
            stack.enter_context(quiet_ray())
        if (folder := args.folder) is None:
            make_samples(folder := Path(stack.enter_context(tempfile.TemporaryDirectory())))
        if not (paths := find(folder, suffixes)):
            sys.exit(f"{folder} has no {', '.join(sorted(suffixes))} files")
        import pyarrow.parquet
        import ray

        gpus = start_ray(args.address)
        stack.callback(ray.shutdown)
        rows, files, writer = 0, set(), None
        for table in pipeline(paths, gpus).iter_batches(batch_size=None, batch_format="pyarrow"):
            rows += len(table)
            files |= set(table["path"].to_pylist())
            if args.output:
                writer = writer or stack.enter_context(
                    pyarrow.parquet.ParquetWriter(args.output, table.schema)
                )
                writer.write_table(table)
    print(f"Made {rows:,} embeddings from {len(files):,} of {len(paths):,} files.")
