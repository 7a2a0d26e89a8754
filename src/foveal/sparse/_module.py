"""A `BlockSparse` as the state of a module.

`nn.Module` registers only tensors and modules. So a `BlockSparse` whose values are a parameter or a buffer is a module
too, with its values and its layout's mask in the state dict. The mask is also a buffer, because
`DistributedDataParallel` broadcasts only parameters and buffers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._core.patterns.checks import can_read
from .._runtime.torch_compat import own_buffers, own_parameters, tensor_version, unsaved_buffer_names
from ._checks import check_same
from ._layout import Layout, layout_shape
from ._stored import Stored, check_sparse


class Registered(nn.Module):
    """The part of such a `BlockSparse` that is a module. Modules replace their tensors, so it looks its values up."""

    def _register(self, values: Tensor, layout: Layout) -> None:
        nn.Module.__init__(self)
        if isinstance(values, nn.Parameter):  # The `register_` methods refuse the name of a property.
            own_parameters(self)["values"] = values
        else:
            own_buffers(self)["values"] = values
            if not getattr(values, "persistent", True):
                unsaved_buffer_names(self).add("values")
        unsaved_buffer_names(self).add("mask")  # It is saved as extra state, which may change the values' shape.
        self._hold_layout(layout)

    def _hold_layout(self, layout: Layout) -> None:
        """Keep this layout, and put a new copy of its mask into the buffer."""
        with torch.inference_mode(False):  # Inference tensors have no version.
            mask = own_buffers(self)["mask"] = layout.to(self._values.device).mask
        self._own_layout, self._seen_mask = layout, (mask, tensor_version(mask))

    def _follow_mask(self) -> None:
        """Take the layout in the buffer if that has been written to. Only then does this wait for the device.

        A buffer that has been replaced is only noted, since loaders put uninitialised memory into unsaved buffers.
        """
        if torch.compiler.is_compiling():
            return
        mask, (seen, version) = own_buffers(self)["mask"], self._seen_mask
        if (
            mask is None
            or mask.is_inference()
            or (mask is seen and tensor_version(mask) == version)
            or not can_read(mask)
        ):
            return
        if mask is seen and not torch.equal(mask, self._own_layout.to(mask.device).mask):
            layout = Layout(mask)
            check_same("number of blocks", "values", self._values.shape[0], "the mask buffer", layout.count)
            self._own_layout = layout
        self._seen_mask = mask, tensor_version(mask)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """As a module's, but first follow the mask, which compiled code cannot do.

        `DistributedDataParallel` lists the modules right after its broadcast.
        """
        self._follow_mask()
        return super().named_modules(*args, **kwargs)

    @property
    def _values(self) -> Any:
        return own_parameters(self)["values"] if "values" in own_parameters(self) else own_buffers(self)["values"]

    @property
    def _layout(self) -> Layout:
        """On the device of the values, wherever they have been put."""
        self._follow_mask()
        layout, device = self._own_layout, self._values.device
        return layout if layout.device == device else layout.to(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move the layout with the values, and refill the mask buffer, which `fn` may have cast or left empty.

        The layout stays behind on a move to the meta device, from which nothing comes back.
        """
        self._follow_mask()
        super()._apply(fn, recurse)
        self._hold_layout(self._own_layout if self._values.is_meta else self._layout)
        return self

    def _is_saved(self) -> bool:
        return "values" not in unsaved_buffer_names(self)

    def get_extra_state(self) -> Tensor:
        """Return the layout's mask."""
        self._follow_mask()
        return self._own_layout.mask

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self._is_saved():
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        """Takes the saved layout before the values, unlike `set_extra_state`, since their number may differ."""
        _, _, missing, _, errors = rest
        own, keys = dict(state_dict), (f"{prefix}values", f"{prefix}_extra_state")
        if self._is_saved() and keys[1] not in own:
            missing.append(keys[1])
        elif self._is_saved():
            try:
                self._load_layout(own.pop(keys[1]), own.get(keys[0]))
            except (TypeError, ValueError) as error:
                errors.append(f"cannot load the layout in {keys[1]}: {error}")
                return
        super()._load_from_state_dict(own, prefix, *rest)
        self._hold_layout(self._own_layout)  # With `assign=True` the values may be on another device now.

    def _load_layout(self, mask: Any, saved: Any) -> None:
        """Checks all that is saved before it changes anything."""
        self._follow_mask()
        own, values = self._own_layout, self._values
        check_same("shape", "the saved layout", layout_shape("the saved layout", mask), "the module's", own._grid)
        if torch.equal(mask.to(own.device), own.mask):
            return
        layout = Layout(mask.to(own.device))
        shape = layout.count, *values.shape[1:]
        if not isinstance(saved, Tensor) or saved.shape != shape:
            found = tuple(saved.shape) if isinstance(saved, Tensor) else saved
            raise ValueError(f"it must come with values of shape {shape}, got {found}")
        self._take_layout(layout)

    def _take_layout(self, layout: Layout) -> None:
        """The values stay the same object, which an optimizer may hold."""
        values = self._values
        if values.shape[0] != layout.count:
            room = values.new_empty((layout.count, *values.shape[1:]))
            # Autograd keeps the old shape for as long as an old graph lives, unless the dtype changes.
            values.grad, values.data = (
                None,
                room.new_empty(0, dtype=torch.cfloat if room.is_floating_point() else torch.float),
            )
            values.data = room
        self._hold_layout(layout)


def _converting(convert: Callable[..., Tensor]) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        """As a tensor's. The layout moves with the values."""
        return self._converted(convert(self._values, *args, **kwargs))

    return method


class Convertible(Stored):
    """The methods of a tensor that a module calls on its buffers, so that `register_buffer` takes a `BlockSparse`."""

    def _converted(self, values: Tensor) -> Self:
        layout = self._layout if values.device == self.device else self._layout.to(values.device)
        return self if values is self._values else self._of(values, layout)

    @property
    def is_meta(self) -> bool:
        return self._values.is_meta

    def is_floating_point(self) -> bool:
        return self._values.is_floating_point()

    def is_complex(self) -> bool:
        return self._values.is_complex()

    def copy_(self, source: Any) -> Self:
        """Takes the values and the layout of a `BlockSparse` with the same shape and block size."""
        check_sparse("source", source)
        check_same("shape", "the tensor", tuple(self.shape), "source", tuple(source.shape))
        check_same("block size", "the tensor", self.block_size, "source", source.block_size)
        layout = source._layout.to(self.device)
        self._take_layout(self._layout if torch.equal(layout.mask, self._layout.mask) else layout)
        self._values.copy_(source._values)
        return self

    def _take_layout(self, layout: Layout) -> None:
        """Other tensors may share the values under the old layout, so they keep them."""
        if layout is not self._layout:
            self._values, self._layout = self._values.new_empty((layout.count, *self._values.shape[1:])), layout

    cpu, cuda = _converting(Tensor.cpu), _converting(Tensor.cuda)
    half, bfloat16 = _converting(Tensor.half), _converting(Tensor.bfloat16)
    float, double = _converting(Tensor.float), _converting(Tensor.double)
