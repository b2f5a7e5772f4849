"""The models of one run, each with its own options and samples."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from graphopt.base.errors import InputError
from graphopt.base.options import Options, Samples, StrPath
from graphopt.check.execute.context import Context
from graphopt.files import hub
from graphopt.files.load import ModelSource, load
from graphopt.files.model_folder import is_folder
from graphopt.files.raw import is_decoder, spread
from graphopt.files.samples import is_raw, read_samples
from graphopt.folder.chains import Chain, chains_among
from graphopt.folder.generating import Generating, Recording
from graphopt.folder.members import Member, Turns, members_of, options_by_member
from graphopt.interface.ports import fix_sizes
from graphopt.ort.arrays import Feeds
from graphopt.ort.session import RunError
from graphopt.plugins.registry import load_registry
from graphopt.run.interface import Presented

_MOST_PROMPTS, _CHECKED_PROMPTS, _HOLD_OUT_EVERY = 64, 2, 4


@dataclass(frozen=True)
class Workload:
    """What a chain makes of one source of samples. It is judged on the `prompts`."""

    generating: Generating
    recordings: Sequence[Recording]
    prompts: Sequence[Feeds]
    source: str

    @property
    def chain(self) -> Chain:
        return self.generating.chain


class Ensemble:
    """A folder's models, or a lone one that may generate with the others in its folder.

    judged: the workloads on which the result has to generate as the original does.
    """

    def __init__(self, source: Path, options: Options, is_fitting: bool) -> None:
        self.source, self.is_lone = source, not is_folder(source)
        members = (
            [Member(source.name, source, load(source))] if self.is_lone else members_of(source)
        )
        self.members, self.turns = members, Turns(members)
        self.notes: list[str] = []
        self._own = {members[0]: options} if self.is_lone else options_by_member(options, members)
        self._registry = load_registry(options.plugins)
        definitions = self._registry.definitions
        self.context = Context(options.provider, options.seed, definitions, options.custom_ops)
        self.judged: list[Workload] = []
        self._chains = self._found_chains()
        is_fitting = is_fitting and options.is_lossy
        if is_fitting and options.calibration is None and self._chains:
            self._route("calibration", options.inputs, is_fitting=True)
        else:
            self._route("calibration", options.calibration, is_fitting=True)
        self._route("inputs", options.inputs, is_fitting=False)
        if options.rename or options.outputs or options.start_at:
            self.notes += ["with its ports renamed or cut, generation is not compared"] * bool(
                self.judged
            )
            self.judged = []

    @classmethod
    def of(cls, source: ModelSource, options: Options, *, is_fitting: bool = False) -> Self | None:
        """None for a lone model that needs nothing but itself and its samples."""
        if not isinstance(source, str | os.PathLike):
            return None
        is_needed = is_folder(source) or is_raw(options.inputs) or is_raw(options.calibration)
        return cls(Path(source), options, is_fitting) if is_needed else None

    def options(self, member: Member) -> Options:
        return self._own[member]

    def workload_of(self, member: Member) -> Workload | None:
        return next((each for each in self.judged if member in each.chain.members), None)

    def _found_chains(self) -> list[Chain]:
        if not self.is_lone:
            return chains_among(self.members)
        [lone], others = self.members, []
        if is_decoder(lone.model) or hub.beside(lone.model, "generation_config.json"):
            for path in sorted(lone.path.parent.glob("*.onnx")):
                with suppress(InputError):
                    others += [Member(path.name, path, load(path))] * (path.name != lone.name)
        return [chain for chain in chains_among([lone, *others]) if lone in chain.members][:1]

    def _route(self, option: str, source: Samples | None, *, is_fitting: bool) -> None:
        """Each model gets the steps that it takes in generation, or else the samples that fit."""
        if source is None:
            return
        workloads = [
            found for chain in self._chains if (found := self._workload(chain, source, is_fitting))
        ]
        self.judged = self.judged or workloads
        refusals: dict[Member, InputError] = {}
        for member in self.members:
            own: Samples | None = _part_for(member, source)
            workload = next((each for each in workloads if member in each.chain.members), None)
            if workload and (steps := workload.generating.samples(member, workload.recordings)):
                own = steps * (2 if len(steps) == 1 else 1)  # A lone batch would be taken apart.
            elif len(self.members) > 1 and (error := self._refusal(member, own)):
                own, refusals[member] = None, error
            self._own[member] = replace(self._own[member], **{option: own})  # type: ignore[arg-type]
        if len(refusals) == len(self.members):
            # One model may take this kind of file, and have more to say than that it cannot.
            raise min(refusals.values(), key=lambda error: "cannot feed" in str(error))
        self.notes += [f"{m.name} has no samples from --{option}: {e}" for m, e in refusals.items()]

    def _refusal(self, member: Member, source: Samples | None) -> InputError | None:
        def read(options: Options) -> None:
            Presented(load(member.model), options, self._registry, self.context).samples(source)

        try:
            self.turns.run(member, replace(self._own[member], inputs=None), read)
        except InputError as error:
            return error
        return None

    def _workload(self, chain: Chain, source: Samples, is_fitting: bool) -> Workload | None:
        entry = chain.encoder or chain.first
        own = _part_for(entry, source)
        if not (chain.encoder or is_raw(own)):
            return None
        options, model = self._own.get(entry) or self._own[self.members[0]], load(entry.model)
        try:
            if entry in self._own:
                fix_sizes(model, options.dim, options.shape)
            samples = read_samples(own, model, by_item=is_fitting, options=options)
        except InputError:
            if self.is_lone and entry not in self._own:
                raise
            return None
        prompts, kind = spread(samples, _MOST_PROMPTS), "inputs"
        recorded = prompts[:_CHECKED_PROMPTS]
        if is_fitting:
            every = min(_HOLD_OUT_EVERY, len(prompts))
            recorded = [each for at, each in enumerate(prompts, 1) if at % every] or prompts
            prompts, kind = prompts[every - 1 :: every], "held-out" if every > 1 else "calibration"
        generating = Generating(chain, self.context)
        try:
            return Workload(generating, generating.record(recorded), prompts, kind)
        except RunError as error:
            self.notes.append(
                f"{chain.later.name} does not generate as decoders usually do: {error}"
            )
            return None


def _part_for(member: Member, source: Samples) -> Samples:
    """A folder of samples may have a part named as the model, or as the model's subfolder."""
    if is_folder(source):
        assert isinstance(source, str | os.PathLike)
        name = Path(member.name)
        parts: list[StrPath] = [name.with_suffix(""), name.with_suffix(".npz"), name.parent]
        return next(path for part in (*parts, "") if (path := Path(source, part)).exists())
    return source
