import subprocess
import sys

SCRIPT = """
import sys
import torch
from noether.core.optimizer import OptimizerWrapper
from noether.core.schemas.optimizers import OptimizerConfig
from noether.internals import dynamo_postponed

model = torch.nn.Linear(2, 1)
before = model.weight.detach().clone()
for kind in ("torch.optim.AdamW", "torch.optim.RMSprop"):
    wrapper = OptimizerWrapper(model, OptimizerConfig(kind=kind, lr=0.1))
    model(torch.ones(1, 2)).sum().backward()
    wrapper.step()
    wrapper.zero_grad()
    wrapper.load_state_dict(wrapper.state_dict())
assert not torch.equal(before, model.weight)
assert not [name for name in sys.modules if name.startswith("torch._dynamo")]

with dynamo_postponed:
    optimized_module = torch._dynamo.OptimizedModule
assert isinstance(torch.compile(model, backend="eager"), optimized_module)

optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.ones(1, 2)).sum().backward()
before = model.weight.detach().clone()
torch.compile(optimizer.step, backend="eager")()
assert torch.allclose(model.weight, before - 0.1)
"""


def test_optimizers_run_without_the_compiler_and_it_still_works_afterwards():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
