"""One rank of a sharded MLP in real Paddle. It runs in Paddle's own environment, from the folder of inputs.npz."""

import numpy as np
import paddle
import paddle.distributed as dist

paddle.set_device("cpu")
inputs, mesh = np.load("inputs.npz"), dist.ProcessMesh([0, 1], dim_names=["mp"])
x, target = (dist.shard_tensor(paddle.to_tensor(inputs[name]), mesh, [dist.Replicate()]) for name in ("x", "target"))
up = dist.shard_tensor(paddle.to_tensor(inputs["up"]), mesh, [dist.Shard(1)])
down = dist.shard_tensor(paddle.to_tensor(inputs["down"]), mesh, [dist.Shard(0)])
up.stop_gradient = down.stop_gradient = False
output = dist.reshard(paddle.matmul(paddle.tanh(paddle.matmul(x, up)), down), mesh, [dist.Replicate()])
loss = ((output - target) ** 2).mean()
loss.backward()
local = {"loss": loss, "up": up.grad, "down": down.grad}
np.savez(f"rank{dist.get_rank()}.npz", **{name: tensor._local_value().numpy() for name, tensor in local.items()})
