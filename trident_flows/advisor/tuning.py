"""Settings for a task that runs in this very process, which must stay light: a helper is asked."""

import os
import time
from dataclasses import replace
from functools import cache

from trident_flows.advisor.desk import Desk
from trident_flows.advisor.question import Question
from trident_flows.history.location import Location
from trident_flows.model.records import Grant, Launch
from trident_flows.tuning.space import Settings, Tuning

# The helper's first answer includes loading scikit-learn.
DEADLINE_S = 10.0


@cache
def _desk(store: Location, _owner: int) -> Desk:
    return Desk(store, DEADLINE_S)


def settings_within(grant: Grant, store: Location, launch: Launch, request: Tuning) -> Settings:
    # A pod's grant follows the task's peaks, so without a bound the two would chase each other up.
    memory = min(grant.memory_bytes, launch.declared.memory_bytes or grant.memory_bytes)
    request = replace(request, memory_bytes=memory, gpu_memory_bytes=grant.gpu_memory_bytes)
    question = Question(replace(launch, at=time.time()), tuning=request)
    [answer] = _desk(store, os.getpid()).ask([question])
    return (answer.tuned or request.unaided()).settings
