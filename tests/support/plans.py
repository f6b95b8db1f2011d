"""Look at the launches that a call would make."""

from support import DEVICE
from torchattn_ops.core.registry import specs
from torchattn_ops.core.target import target_of


def plan_of(op, *args, **options):
    return specs[op].prepare(*args, **options).kernel_plan(target_of(DEVICE), sm90=False)


def kernels_in(plan):
    return [step.launch.kernel.name for step in plan.steps if hasattr(step, "launch")]
