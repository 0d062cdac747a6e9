"""Saves the blocks and creates the work pools that prefect.yaml names."""

import os
import subprocess
import sys

from prefect_blocks import TridentConfig, TridentDeployment

config = TridentConfig(store=os.environ.get("TRIDENT_DB"), max_memory="8Gi", oom_resubmits=1)
config.save("main", overwrite=True)
launcher = TridentDeployment(deployment="report/nightly", config=config, input_parameter="rows")
launcher.save("report", overwrite=True)

for name, kind in (("sized", "trident-process"), ("stock-kubernetes", "kubernetes")):
    create = ["work-pool", "create", name, "--type", kind, "--overwrite"]
    subprocess.run([sys.executable, "-m", "prefect", *create], check=True)
