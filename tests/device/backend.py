"""A second device that computes on the host, refuses what an accelerator refuses, and counts the host's waits.

It is torch's PrivateUse1 backend, written in Python. Each of its tensors is a view of host memory, and each of its
kernels is the CPU's:

    tensors on the device -> check and count -> views on the host -> the CPU's kernel -> views on the device

It has no streams, autocast, memory limit or kernels of its own, so it says nothing about speed or a GPU's rounding.
`install` changes the process for good.
"""

import sys
from collections import Counter
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from diffusers.utils import torch_utils
from torch.utils import backend_registration

from tests.fixtures.counting import INDEXING, reads_values

NAME = "strict"
HOST = torch.device("cpu")
COPIES = {"copy_", "_to_copy"}
# These have no CPU kernel, but torch's generic one would ask the backend for an operator that the CPU lacks.
GENERIC = COPIES | {"convolution", "native_layer_norm", "native_group_norm"}
DOUBLES = (torch.float64, torch.complex128)

_SET_STORAGE = torch.ops.aten.set_.source_Storage_storage_offset
_set_storage_on_any_device = partial(_SET_STORAGE.redispatch, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU))
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
_stock_data = torch._C.TensorBase.data


class _State:
    device = None  # torch knows its name only after `install`
    library = None  # the kernels stay registered while it lives
    has_float64 = True
    waits = None  # a counter, while somebody counts
    noise = torch.Generator()


def install():
    """Gives this process the device, under the name `NAME`."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _DeviceModule())
    _State.device = torch.device(NAME, 0)
    _State.library = torch.library.Library("aten", "IMPL")
    for operator in _operators():
        kernel = _set_storage_on_any_device if operator is _SET_STORAGE else _Kernel(operator)
        _State.library.impl(operator, kernel, "PrivateUse1")
    _let_weights_move_in_place()
    _let_storages_be_copied()
    torch.Generator = _Generator
    torch.accelerator.empty_cache = lambda: None  # torch's own asks for an allocator, which this backend lacks


class Place(NamedTuple):
    """The line outside torch that caused a wait."""

    module: str
    line: int


@contextmanager
def counted_waits():
    """Yields a counter of the block's waits by place: reads of a value, and copies that block."""
    with mock.patch.object(_State, "waits", Counter()) as waits:
        yield waits


@contextmanager
def without_float64():
    """Inside the block the device refuses float64, as MPS does, and diffusers knows that it does."""
    lacking = torch_utils._DTYPE_UNSUPPORTED_DEVICES
    with mock.patch.dict(lacking, {torch.float64: {NAME}}), mock.patch.object(_State, "has_float64", False):
        yield


def _operators():
    """Yields the operators that a backend must bring. torch composes the others from them."""
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace != "aten" or _has_kernel(qualified, "CompositeImplicitAutograd"):
            continue
        if name in GENERIC or _has_kernel(qualified, "CPU"):
            packet, _, overload = name.partition(".")
            yield getattr(getattr(torch.ops.aten, packet), overload or "default")


class _Kernel:
    """One operator on the device."""

    def __init__(self, operator):
        self.operator = operator
        self.name = operator.overloadpacket.__name__
        is_bitwise = self.name.startswith("__")
        self.is_pointwise = torch.Tag.pointwise in operator.tags or is_bitwise or self.name == "floor_divide"
        self.is_random = any(each.name == "generator" and each.kwarg_only for each in operator._schema.arguments)

    def __call__(self, /, *args, **kwargs):
        views = _Views()
        host_args = views.to_host(args)
        host_kwargs = {key: views.to_host(value) for key, value in kwargs.items()}
        self._refuse_host_tensors(args, views.given)
        if self.is_random:
            host_kwargs["generator"] = _generator_for(kwargs.get("generator"))
        if self._waits(args, kwargs):
            _count_wait()

        # A Python number that torch had wrapped in a tensor arrives as a number, which needs another overload.
        has_number = self.is_pointwise and len(views.given) == 1
        run = self.operator.overloadpacket if has_number else self.operator
        result = run(*host_args, **host_kwargs)
        return result if kwargs.get("device") == HOST else views.to_device(result)

    def _refuse_host_tensors(self, args, given):
        """As on CUDA, only a copy, an index, or a single number that is read may be on the host."""
        if self.name in COPIES:
            return
        is_indexing = self.name in INDEXING
        takes_numbers = self.is_pointwise or is_indexing or "fill" in self.name
        operands = (args[0], *args[2:3]) if is_indexing else given
        for tensor in operands:
            if not tensor.is_cpu:
                continue
            is_target = tensor is args[0] and (is_indexing or self.name.endswith("_"))
            if tensor.ndim or is_target or not takes_numbers:
                raise RuntimeError(f"Expected all tensors to be on the same device, but {self.name} got one on the cpu")

    def _waits(self, args, kwargs):
        if self.name == "_to_copy":
            target = kwargs.get("device") or args[0].device
            return _copy_waits(args[0].device, target, kwargs.get("non_blocking"))
        if self.name == "copy_":
            target, source, *non_blocking = args
            is_number = not torch.is_tensor(source)
            return not is_number and _copy_waits(source.device, target.device, any(non_blocking))
        if self.name in INDEXING and any(index is not None and index.is_cpu and index.ndim for index in args[1]):
            return True  # the index is uploaded first
        return reads_values(self.operator, self.name, args, kwargs)


def _copy_waits(source, target, non_blocking):
    """A download counts even if it does not block, since the host must wait before it uses the values."""
    if source.type == target.type:
        return False
    return target == HOST or not non_blocking


def _count_wait():
    if _State.waits is None:
        return
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith((__file__, *torch.__path__)):
        frame = frame.f_back
    _State.waits[Place(frame.f_globals.get("__name__"), frame.f_lineno)] += 1


class _Views:
    """Carries one call's arguments to the host and its results back. Both sides share their memory."""

    def __init__(self):
        self.given = []
        self._originals = {}  # by the id of a view on the host
        self._storages = {}  # the device's, by the span of host memory, so that torch sees which tensors are aliases

    def to_host(self, value):
        if isinstance(value, torch.Tensor):
            return self._view_on_host(value)
        if isinstance(value, (list, tuple)):
            return [item if type(item) is int else self.to_host(item) for item in value]
        if isinstance(value, torch.device) and value.type == NAME:
            return HOST
        return value

    def _view_on_host(self, value):
        view = value
        if not value.is_cpu and not value.is_meta:
            storage = value.untyped_storage()
            self._storages[_span(storage)] = storage
            view = _over(storage.on_host, value.dtype, value.storage_offset(), value.shape, value.stride())
        self.given.append(value)
        self._originals[id(view)] = value
        return view

    def to_device(self, result):
        if isinstance(result, (list, tuple)):
            return type(result)([self.to_device(item) for item in result])
        if not isinstance(result, torch.Tensor) or result.is_meta:
            return result
        tensor = self._originals.get(id(result))  # an argument, if the kernel wrote in place
        if tensor is result:
            return result
        if result.dtype in DOUBLES and not _State.has_float64:
            raise TypeError(f"the device has no {result.dtype}")
        if tensor is None:
            tensor = torch._C._acc.create_empty_tensor((0,), result.dtype)
        storage = self._storage_over(result.untyped_storage())
        with torch._C._AutoDispatchBelowADInplaceOrView():  # so that this does not count as an edit
            _set_storage_on_any_device(tensor, storage, result.storage_offset(), result.shape, result.stride())
        return tensor

    def _storage_over(self, memory):
        span = address, size = _span(memory)
        if span not in self._storages:
            self._storages[span] = torch._C._construct_storage_from_data_pointer(address, _State.device, size)
            self._storages[span].on_host = memory
        return self._storages[span]


def _span(storage):
    return storage.data_ptr(), storage.nbytes()


def _over(memory, dtype, *layout):
    """Returns a host tensor over a host storage."""
    return torch.empty(0, dtype=dtype, device=HOST).set_(memory, *layout)


class _DeviceModule(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    def manual_seed_all(self, seed):
        _State.noise.manual_seed(seed)

    def get_rng_state(self, device=None):
        return _State.noise.get_state()

    def set_rng_state(self, state, device=None):
        _State.noise.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def mem_get_info(self, device=None):
        """No memory is ever free, so a ComponentsManager keeps one model on the device at a time."""
        return 0, 0

    def synchronize(self, device=None):
        _count_wait()

    def empty_cache(self):
        pass


class _GeneratorType(type(torch.Generator)):
    def __instancecheck__(cls, value):
        return isinstance(value, cls.__base__)

    def __call__(cls, device="cpu"):
        generator = super().__call__("cpu")
        cls.devices[_identity(generator)] = torch.device(device)
        return generator


class _Generator(torch.Generator, metaclass=_GeneratorType):
    """Stands in for `torch.Generator`, which cannot be made for a backend in Python. It draws on the host."""

    devices = {}  # noqa: RUF012

    @property
    def device(self):
        return self.devices[_identity(self)]


def _identity(generator):
    """A kernel gets another Python object for the same generator, so `id` would not do."""
    return generator._cdata


def _generator_for(given):
    if given is None:
        return _State.noise
    if _Generator.devices.get(_identity(given), HOST).type != NAME:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    return given


def _let_weights_move_in_place():
    """`Module.to` and group offload assign to `.data`, which torch allows across devices only for its own backends."""

    def set_data(tensor, value):
        if tensor.device == value.device:
            _stock_data.__set__(tensor, value)
        else:
            torch._C._swap_tensor_impl(tensor, value.detach().requires_grad_(tensor.requires_grad))

    def can_set_data(tensor, value):
        return stock_can_set_data(tensor, value) or not (tensor.is_meta or value.is_meta)

    stock_can_set_data = torch._has_compatible_shallow_copy_type
    torch._has_compatible_shallow_copy_type = can_set_data
    torch.Tensor.data = property(_stock_data.__get__, set_data)


def _let_storages_be_copied():
    """`deepcopy`, `torch.save` and `torch.load` copy whole storages, for which torch would need an allocator."""

    def copy_to(storage, device, non_blocking=False):
        memory = storage.on_host if storage.device.type == NAME else storage
        return _over(memory, torch.uint8).to(device, copy=True).untyped_storage()

    torch.UntypedStorage.to = copy_to
    torch.UntypedStorage.cpu = lambda storage: copy_to(storage, HOST)
    torch.UntypedStorage.clone = lambda storage: copy_to(storage, storage.device)
