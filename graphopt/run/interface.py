"""The original as the user wants to call it. Every result is checked against that.

Each edit that adds or changes nodes is first checked against the original, by a route of its own.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import onnx_ir as ir

from graphopt.accuracy.runs import SampleError
from graphopt.accuracy.trial import Trial
from graphopt.base.errors import CheckError, Inapplicable, InputError, UncheckedError
from graphopt.base.faults import describe_fault
from graphopt.base.options import FLAGS, Options, Role, Samples
from graphopt.base.spelling import unknown
from graphopt.check.checker import Checker
from graphopt.check.claim import Side
from graphopt.check.compare.reference import ROUTINE_EFFORT, Reference
from graphopt.check.evidence import Verdict
from graphopt.check.execute import programs
from graphopt.check.execute.context import Context
from graphopt.files.external import Origin
from graphopt.files.load import load
from graphopt.files.own_file import own_file
from graphopt.files.pictures import PICTURE_FORM, PictureForm
from graphopt.files.ports import required_inputs
from graphopt.files.samples import read_samples
from graphopt.files.save import to_proto
from graphopt.graph.decline import Decline
from graphopt.graph.reader import Reader
from graphopt.graph.shapes import Shapes
from graphopt.interface.cutting import keep_outputs, start_at
from graphopt.interface.dynamic.item_by_item import item_by_item
from graphopt.interface.dynamic.patcher import make_dynamic
from graphopt.interface.dynamic.request import dynamic_axes, fix_open_axes
from graphopt.interface.genai import describe, genai_files
from graphopt.interface.generation import DecoderPorts, keep_last_logits
from graphopt.interface.io_layout import set_io_layout
from graphopt.interface.io_types import set_io_types
from graphopt.interface.padding import attention_masks, zero_padded_outputs
from graphopt.interface.pixels import take_pixels
from graphopt.interface.port_maps import PortMaps, agree
from graphopt.interface.ports import calling_differences, fix_sizes
from graphopt.interface.wrapping import Promise, map_port, rename_ports
from graphopt.ort.arrays import Feeds, Shape, fetch
from graphopt.plugins.edit import Edit
from graphopt.plugins.registry import Registry
from graphopt.run.opset_choice import at_requested_opset

_SCAN_OPSET = 11
_MAPPED_SAMPLES = 2

SideFiles = Callable[[Path], Mapping[str, str]]
"""What an edit adds to an output folder, as texts by name, to go beside the model. It gets the path
of the result in that folder, where all other files are in place already."""


class Presented:
    """`model` is the original after the edits. They take the names that it has in its file."""

    def __init__(
        self, model: ir.Model, options: Options, registry: Registry, context: Context
    ) -> None:
        edits = registry.edits_for(options)
        self.model, self.notes = model, list[str]()
        self.is_edited = bool(edits or options.given(Role.INTERFACE))
        self._options, self._registry, self._context = options, registry, context
        self._form = PictureForm.of(options)
        self._front: ir.Model | None = None
        self.side_files: list[SideFiles] = []
        if options.dim or options.shape:
            fix_sizes(model, options.dim, options.shape)
        self._cut()
        for edit in edits:
            self._apply(edit)
        if options.dynamic:
            self._make_dynamic()
        if options.skip_padding:
            self._zero_padding()
        if options.for_generation:
            self._keep_last_logits()
        self._wrap()

    def samples(self, source: Samples | None, *, by_item: bool = False) -> Sequence[Feeds]:
        """They may be for the new interface, or for the one in the file."""
        if source is None:
            return []
        read = partial(read_samples, source, by_item=by_item, options=self._options)
        try:
            return read(self.model)
        except InputError:
            if self._front is not None:
                with suppress(InputError):
                    return read_samples(self._run(self._front, read(self._front)), self.model)
            raise

    def _run(self, model: ir.Model, samples: Sequence[Feeds]) -> list[Feeds]:
        names = [value.name or "" for value in model.graph.outputs]
        program = programs.plain(Side.whole(model, Shapes(model)), self._context)
        with Trial(self._context, program, samples, deployed=False) as trial:
            return [dict(zip(names, trial.run(at), strict=True)) for at in range(len(samples))]

    def _cut(self) -> None:
        if self._options.outputs:
            keep_outputs(self.model, self._options.outputs)
        if self._options.start_at:
            self._front = load(self.model)
            start_at(self.model, self._options.start_at)
            keep_outputs(self._front, [value.name or "" for value in required_inputs(self.model)])
            self._take_pictures(self._front)

    def _take_pictures(self, model: ir.Model) -> None:
        for value in model.graph.inputs:
            value.meta[PICTURE_FORM] = self._form

    def _zero_padding(self) -> None:
        if not attention_masks(self.model, Shapes(self.model)):
            raise Inapplicable(
                "no input is an attention mask of [batch, tokens], so nothing says which tokens "
                f"are padding; export it with its mask, or leave out {FLAGS['skip_padding'].name}",
                "skip_padding",
            )
        self._map_outputs(zero_padded_outputs, "zero at padded tokens")

    def _keep_last_logits(self) -> None:
        if (ports := DecoderPorts.of(Reader(self.model, Shapes(self.model)))) is None:
            raise Inapplicable(
                "the model is no decoder with a key-value cache; export it with one, as Optimum's "
                "task text-generation-with-past does, or leave out --for-generation",
                "for_generation",
            )
        self._map_outputs(partial(keep_last_logits, ports=ports), "for each row's last token only")
        try:
            describe(self.model)
        except Decline as decline:
            self.notes.append(f"onnxruntime-genai cannot serve the model: {decline.reason}")
        else:
            self.side_files.append(genai_files)

    def _map_outputs(self, edit: Callable[[ir.Model], Mapping[str, Promise]], meaning: str) -> None:
        original = load(self.model)
        if not (promises := edit(self.model)):
            return
        self.notes.append(f"{meaning}: {', '.join(promises)}")
        samples = self._explored(self.model).samples_at_hand()[0]
        for stored in samples[:_MAPPED_SAMPLES]:
            feeds = {name: fetch(item) for name, item in stored.items()}
            [outputs], [former] = (self._run(each, [feeds]) for each in (self.model, original))
            for name, promise in promises.items():
                if not agree(promise(feeds, former[name]), outputs[name]):
                    raise CheckError(f"'{name}' is not the original's {meaning}; leave that out")

    def _wrap(self) -> None:
        model, options = self.model, self._options
        self._take_pictures(model)
        if not (options.take_pixels or options.io_layout or options.io_type or options.rename):
            return
        original, pixels, transposed = load(model), list[str](), list[str]()
        if options.take_pixels:
            pixels = take_pixels(model, options.take_pixels, self._form)
            mean, std = (
                ",".join(f"{n:g}" for n in each) for each in (self._form.mean, self._form.std)
            )
            self.notes.append(
                f"changed to uint8 {options.take_pixels.upper()} pixels, channels last, with mean "
                f"{mean} and std {std}: {', '.join(pixels)}"
            )
        if options.io_layout:
            transposed = set_io_layout(model, options.io_layout)
            names, layout = ", ".join(transposed), options.io_layout.upper()
            self.notes.append(
                f"changed to {layout}: {names}" if names else f"the images were {layout} already"
            )
        if options.io_type:
            set_io_types(model, options.io_type)
        if options.rename:
            rename_ports(model, options.rename)
        self._check_ports(PortMaps(original, options, pixels, transposed))

    def _check_ports(self, maps: PortMaps) -> None:
        """If the model runs on no sample, the check of the result reports that."""
        samples = self.samples(self._options.inputs or None)[:1]
        for feeds in samples or self._explored(self.model).samples_at_hand()[0][:1]:
            feeds = {name: fetch(item) for name, item in feeds.items()}
            try:
                [outputs] = self._run(self.model, [feeds])
            except (SampleError, CheckError, UncheckedError):
                return
            [former] = self._run(maps.original, [maps.former_inputs(feeds)])
            if name := maps.differing(former, outputs):
                raise CheckError(
                    f"with its ports changed, the model differs from the original in '{name}'; "
                    "leave that change out"
                )

    def _make_dynamic(self) -> None:
        """Whatever else holds of the result, at the original's own sizes it is the original."""
        requests = dynamic_axes(self.model, self._options.dynamic)
        declared = load(self.model)
        fix_open_axes(self.model, requests, cache(lambda: _shapes_run(self._explored(declared))))
        original = self.model
        for name, axes in requests.items():
            dynamic, is_batch = make_dynamic(self.model, axes, name)
            subject = f"with '{name}' dynamic"
            if is_batch:
                opset = max(self.model.opset_imports.get("", 0), _SCAN_OPSET)
                each = item_by_item(at_requested_opset(self.model, opset, ()), dynamic, axes, name)
                self._adopt(
                    dynamic, self._explored(each), subject, "the original on each item alone"
                )
            else:
                self._adopt_length(dynamic, axes, subject)
        subject = f"with {', '.join(map(repr, requests))} dynamic"
        standard = "the original at its own sizes"
        self._adopt(self.model, self._explored(original), subject, standard)

    def _adopt_length(self, dynamic: ir.Model, axes: Mapping[str, int], subject: str) -> None:
        """Nothing says what another length should give, but the model has to run on one."""
        port, axis = next(iter(axes.items()))
        own = next(v.shape[axis] for v in self.model.graph.inputs if v.name == port and v.shape)
        runs = self._explored(dynamic)
        if all(shapes[port][axis] == own for shapes in _shapes_run(runs)):
            raise CheckError(
                f"{subject}, the model runs at no size but {own}; give --inputs of another size "
                "that it should take, or leave the size fixed"
            )
        self.model = dynamic
        self.notes.append(f"{subject}, the model works along it as a length, not item by item")

    def _apply(self, edit: Edit) -> None:
        mapped, opset = load(self.model), self.model.opset_imports.get("")
        for kind, maps in (("input", edit.inputs), ("output", edit.outputs)):
            ports = {value.name or "": value for value in getattr(mapped.graph, f"{kind}s")}
            for name, piece in maps.items():
                if name not in ports:
                    raise InputError(f"the edit {edit.name}: {unknown(kind, name, ports)}")
                brought = at_requested_opset(load(piece), opset, self._registry.definitions)
                map_port(mapped, ports[name], brought)
        if edit.apply is None:
            self.model = load(mapped)
            self.notes.append(f"the maps of the edit {edit.name} were attached")
            return
        try:
            edited = load(edit.apply(to_proto(self.model)))
        except (Exception, SystemExit) as error:
            raise InputError(
                f"the edit {edit.name} raised {describe_fault(error)}; fix it, or skip it"
            ) from error
        Origin.of(self.model).attach(edited)
        self._adopt(
            edited,
            self._explored(load(mapped)),
            f"after the edit {edit.name}",
            "the original between its maps",
        )

    def _explored(self, model: ir.Model) -> Reference:
        context, given = self._context, list[Feeds]()
        self._take_pictures(model)
        with suppress(InputError):  # The samples may be for another edit's interface.
            given += read_samples(self._options.inputs or [], model, options=self._options)[:2]
        reference = partial(Reference, model, own_file(None, model, context.scratch))
        with suppress(InputError):  # They may also be of a size that only the result takes.
            return reference(given, Checker(context)).explored()
        return reference([], Checker(context)).explored()

    def _adopt(self, edited: ir.Model, reference: Reference, subject: str, standard: str) -> None:
        """Go on with `edited`, if it gives what `reference` does."""
        context = self._context
        reason = "; ".join(calling_differences(reference.model, edited))
        if not reason:
            side = Side.whole(edited, Shapes(edited), own_file(None, edited, context.scratch))
            evidence = reference.compare(side, ROUTINE_EFFORT)
            if evidence.verdict is Verdict.UNCHECKED:
                raise UncheckedError(f"{subject}, the model cannot be checked: {evidence.reason}")
            reason = "" if evidence else evidence.reason
        if reason:
            raise CheckError(
                f"{subject}, the model differs from {standard}: {reason}; leave that change out"
            )
        self.model = edited
        self.notes.append(f"{subject}, the model was verified against {standard}")


def _shapes_run(reference: Reference) -> list[Mapping[str, Shape]]:
    return [sample.probe.shapes for sample in reference.samples if not sample.probe.is_empty]
