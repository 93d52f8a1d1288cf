"""Regret of banditflow on worlds like users' own, beside the best peer at its best setting for each.

Regret is the share of the attainable gain that is missed after the first window: 0 always takes the best
action, and 1 is chance.
"""

import argparse
import logging
from collections.abc import Callable, Sequence
from itertools import chain
from statistics import geometric_mean, mean
from typing import NamedTuple

import numpy as np

from benchmarks import report
from benchmarks.arena.peers import PEERS, Peer
from benchmarks.arena.product import SETTINGS, Product
from benchmarks.arena.unseen import UNSEEN
from benchmarks.arena.world import World
from benchmarks.arena.worlds import WORLDS

ALL_WORLDS: dict[str, type[World]] = WORLDS | UNSEEN


class Best(NamedTuple):
    regret: float
    peer: str  # with its setting


def regret(world: World, player: Peer | Product) -> float:
    missed, attainable = [], []
    for number in range(world.windows):
        window = world.window(number)
        taken, best = player.play(window), window.means.max(axis=1)
        missed.append((best - window.means[np.arange(len(taken)), taken]).mean())
        attainable.append((best - window.means.mean(axis=1)).mean())
    return float(sum(missed[1:]) / sum(attainable[1:]))


def best_setting(kind: type[World], peer: str, seeds: Sequence[int]) -> Best:
    return min(
        Best(
            mean(regret(world := kind(seed), PEERS[peer](world, setting, seed)) for seed in seeds),
            f"{peer} {setting}",
        )
        for setting in PEERS[peer].SETTINGS
    )


def play_product(kind: type[World], player: str, seeds: Sequence[int]) -> tuple[float, float]:
    """Return the mean regret, and the mean processor time of a window."""
    regrets, seconds = [], []
    for seed in seeds:
        product = Product(world := kind(seed), SETTINGS[player], seed)
        with product.loop:
            regrets.append(regret(world, product))
        seconds += product.seconds
    return mean(regrets), mean(seconds)


def compare(name: str, players: Sequence[str], seeds: Sequence[int]) -> dict[str, float]:
    """Print one world's figures. Return our regret over the best peer's, for each of our players."""
    kind, ratios = ALL_WORLDS[name], {}
    peers = [best_setting(kind, peer, seeds) for peer in players if peer in PEERS]
    for peer in peers:
        report.remark(f"{name}, a peer's regret", peer=f"{peer.peer} {peer.regret:.3f}")
    best = min(peers, default=None)
    for player in (player for player in players if player in SETTINGS):
        ours, seconds = play_product(kind, player, seeds)
        peer = f"{best.peer} {best.regret:.3f}" if best else ""
        report.figure(f"{name}, {player}, regret", ours, peer=peer, form="{:.3f}")
        if best:
            ratios[player] = ratio = ours / best.regret
            report.figure(f"{name}, {player}, over the best peer's", ratio, form="{:.2f}")
        report.figure(
            f"{name}, {player}, a window of {kind.events:,} decisions",
            seconds,
            form="{:.2f} s",
        )
    return ratios


def _list_of(known: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is unknown: use {', '.join(known)}")
        return text.split(",")

    return parse


def seed_list(text: str) -> list[int]:
    return [int(seed) for seed in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.arena", description=__doc__)
    parser.add_argument(
        "worlds",
        nargs="*",
        type=_list_of([*ALL_WORLDS, "unseen"]),
        default=[list(WORLDS)],
        help=f"by default {', '.join(WORLDS)}; `unseen` stands for {', '.join(UNSEEN)}",
    )
    players = [*SETTINGS, *PEERS]
    parser.add_argument(
        "--players", type=_list_of(players), default=["default", *PEERS], help=f"some of {','.join(players)}"
    )
    parser.add_argument("--seeds", type=seed_list, default=[1, 2, 3], help="by default 1,2,3")
    given = parser.parse_args()
    logging.getLogger("banditflow").setLevel(logging.ERROR)
    report.heading(f"Regret after the first window, with seeds {', '.join(map(str, given.seeds))}")
    ratios = []
    for word in chain.from_iterable(given.worlds):
        for name in UNSEEN if word == "unseen" else [word]:
            if missing := ALL_WORLDS[name].missing_data():
                report.remark(f"{name} is SKIPPED: it needs {missing}")
            else:
                ratios.append(compare(name, given.players, given.seeds))
    for player in ratios[0] if ratios else ():
        report.figure(
            f"{player}, geometric mean of {len(ratios)} ratios",
            geometric_mean(world[player] for world in ratios),
            form="{:.2f}",
        )
