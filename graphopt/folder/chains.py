"""Which models of a folder generate together, going by their inputs and outputs."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from graphopt.base.errors import InputError
from graphopt.files import hub
from graphopt.files.raw import is_decoder, ports_of
from graphopt.files.steps import BRANCH, STATES, TOKENS, present_of
from graphopt.folder.members import Member
from graphopt.ort.generation import Rules

_STEPS = 32


@dataclass(frozen=True)
class Chain:
    """One way to generate. `first` takes the first step, and may take the `later` ones too."""

    encoder: Member | None
    first: Member
    later: Member

    @property
    def members(self) -> list[Member]:
        return list(dict.fromkeys(filter(None, (self.encoder, self.first, self.later))))

    def rules(self) -> Rules:
        model = self.first.model
        config: dict[str, Any] = {}
        for name in ("config.json", "generation_config.json"):
            config |= {k: v for k, v in hub.configuration(model, name).items() if v is not None}
        try:
            return _rules(config, has_encoder=self.encoder is not None)
        except (TypeError, ValueError, KeyError) as error:
            raise InputError(
                f"the configuration beside {self.first.path} has no usable {error}; "
                "copy generation_config.json there"
            ) from error


def chains_among(members: Sequence[Member]) -> list[Chain]:
    """Optimum exports a merged decoder beside the two that it was merged from: two chains."""
    decoders = [member for member in members if is_decoder(member.model)]
    encoders = [member for member in members if _is_encoder(member) and member not in decoders]
    starters = [member for member in decoders if not _caches(member)]
    pairs = []
    for later in filter(_caches, decoders):
        fitting = (each for each in starters if _caches(later) <= _outputs(each))
        pairs.append((later if _can_start(later) else _partner(later, fitting) or later, later))
    pairs += [(each, each) for each in starters if all(each is not first for first, _ in pairs)]
    chains = []
    for first, later in pairs:
        needs_encoder = STATES in ports_of(first.model)
        encoder = _partner(first, encoders) if needs_encoder else None
        if (encoder or not needs_encoder) and _caches(first) <= _outputs(first):
            chains.append(Chain(encoder, first, later))
    return chains


def _outputs(member: Member) -> set[str | None]:
    return {value.name for value in member.model.graph.outputs}


def _caches(member: Member) -> set[str | None]:
    return {*map(present_of, ports_of(member.model))} - {None}


def _can_start(decoder: Member) -> bool:
    """Whether a decoder with caches takes a whole prompt, and needs no other to fill them."""
    ports = ports_of(decoder.model)
    is_open = all(ports[name].shape[-1:] == (None,) for name in TOKENS if name in ports)
    return BRANCH in ports or (is_open and not any("encoder" in name for name in ports))


def _is_encoder(member: Member) -> bool:
    return any(len(value.shape or "...") == 3 for value in member.model.graph.outputs[:1])


def _partner(member: Member, others: Iterable[Member]) -> Member | None:
    """Of the hub's many variants in one folder, the one whose name differs in fewest words."""

    def words(each: Member) -> set[str]:
        return set(re.split(r"[\W_]", each.path.stem))

    near = (other for other in others if other.path.parent == member.path.parent)
    return min(near, key=lambda other: len(words(member) ^ words(other)), default=None)


def _rules(config: dict[str, Any], *, has_encoder: bool) -> Rules:
    def tokens(key: str) -> list[int]:
        given = config.get(key, [])
        return list(map(int, given if isinstance(given, list) else [given]))

    starts = tokens("decoder_start_token_id") or tokens("bos_token_id")
    if has_encoder and not starts:
        raise KeyError("decoder_start_token_id")
    forced = dict(enumerate(tokens("forced_bos_token_id") if has_encoder else ()))
    forced |= {at - 1: int(n) for at, n in config.get("forced_decoder_ids", ()) if n is not None}
    for token in tokens("no_timestamps_token_id"):
        if token not in forced.values() and (forced or not config.get("is_multilingual")):
            forced[max(forced, default=-1) + 1] = token
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 2 * _STEPS
    return Rules(
        start=[*starts, 0][0],
        pad=max([*tokens("pad_token_id"), *tokens("eos_token_id"), 0][0], 0),
        ends=tokens("eos_token_id"),
        forced=forced,
        banned=tokens("suppress_tokens"),
        banned_first=tokens("begin_suppress_tokens"),
        steps=min(_STEPS, positions // 2),
    )
