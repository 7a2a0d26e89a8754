"""Run the source of `hopper`'s softmax on a CPU, as one warp of 16 rows. Triton's interpreter cannot run Gluon.

Only the arithmetic is real: layouts are dropped, and the inline PTX is replaced.
"""

import math
from types import FunctionType, SimpleNamespace

import torch
import triton

from foveal._core.kernels.common import softmax as shared
from foveal._core.kernels.hopper import channels, masks, softmax

ROWS, COLUMNS = 16, 128


class Held(torch.Tensor):
    type = SimpleNamespace(layout=None)


def _exp2(powers):
    """As the GPU's, it flushes tiny results to 0. In float64, so that vector and scalar code agree."""
    return torch.where(powers < -126, 0.0, powers.double().exp2().float())


LANGUAGE = SimpleNamespace(
    SliceLayout=lambda *_: None,
    abs=torch.abs,
    convert_layout=lambda values, *_, **__: values,
    exp=torch.exp,
    exp2=_exp2,
    float32=torch.float32,
    fma=lambda a, b, c: (a.double() * b + c).float(),
    join=lambda *pair: torch.stack(pair, -1),
    log=torch.log,
    max=torch.amax,
    maximum=lambda a, b: torch.fmax(a, torch.as_tensor(b)),
    minimum=torch.fmin,
    split=lambda pairs: pairs.unbind(-1),
    static_range=range,
    sum=torch.sum,
    where=torch.where,
)


class Warp:
    def __init__(self):
        self.votes, names = [], {}
        for module in shared, masks, channels, softmax:
            for name, value in vars(module).items():
                if isinstance(value, triton.runtime.KernelInterface):
                    value = FunctionType(value.fn.__code__, names)
                names[name] = value.value if isinstance(value, triton.language.constexpr) else value
        names.update(gl=LANGUAGE, tl=LANGUAGE, pack=torch.Tensor.to, pinned=lambda values: values, any_above=self._vote)
        self.kernel = SimpleNamespace(**names)

    def _vote(self, values, limits):
        self.votes[-1] += (outcome := not (values <= limits).all())
        return outcome

    def attend(self, products, value, scale=1.0, sink=None, explicit=False):
        """Output and lse, from float32 products that hold -inf where hidden. `votes` counts each box's branches."""
        kernel, half, scale = self.kernel, value.dtype, shared.scale_argument(scale, not explicit)
        boxes = (products * scale.factor if explicit else products).as_subclass(Held).split(COLUMNS, 1)
        values = value.float().split(COLUMNS)
        p, row_max, _ = kernel.online_softmax_step(boxes[0], torch.full((ROWS,), -math.inf), scale, explicit)
        row_sums = kernel.thread_sums(p)
        zeros = row_sums.new_zeros(ROWS, value.shape[1])
        state = kernel.SoftmaxState((zeros,), p.to(half), row_max, row_sums, row_sums * 0, row_sums * 0)
        for scores, previous in zip(boxes[1:], values[:-1], strict=True):
            self.votes.append(0)
            acc = state.acc[0] + state.p.float() @ previous
            first = kernel.weigh_half(scores, 0, state, scale, explicit, half)
            state = kernel.lazy_softmax_step(scores, first, state._replace(acc=(acc,)), scale, explicit, half)
        row_sum = state.row_sums.sum(1)
        factor, lse = kernel.finish(state.row_max, row_sum, sink, scale, explicit)
        acc = state.acc[0] + state.p.float() @ values[-1]
        out = acc * kernel.without_excess(factor, row_sum, state.excess.sum(1))[:, None]
        return out.to(half).as_subclass(torch.Tensor), lse.as_subclass(torch.Tensor)
