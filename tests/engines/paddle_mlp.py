"""One rank of a tensor-parallel MLP in real Paddle, for test_mesh_api.py to compare with.

This script runs in Paddle's own environment. It reads inputs.npz, and writes the loss and its shards of the gradients.
"""

import numpy as np
import paddle
import paddle.distributed as dist

paddle.set_device("cpu")
inputs = np.load("inputs.npz")
mesh = dist.ProcessMesh([0, 1], dim_names=["mp"])


def distribute(name, placement):
    return dist.shard_tensor(paddle.to_tensor(inputs[name]), mesh, [placement])


x = distribute("x", dist.Replicate())
target = distribute("target", dist.Replicate())
up = distribute("up", dist.Shard(1))
down = distribute("down", dist.Shard(0))
up.stop_gradient = False
down.stop_gradient = False

hidden = paddle.tanh(paddle.matmul(x, up))
output = dist.reshard(paddle.matmul(hidden, down), mesh, [dist.Replicate()])
loss = ((output - target) ** 2).mean()
loss.backward()

results = {"loss": loss, "up": up.grad, "down": down.grad}
local_results = {name: tensor._local_value().numpy() for name, tensor in results.items()}
np.savez(f"rank{dist.get_rank()}.npz", **local_results)
