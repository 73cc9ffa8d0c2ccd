"""Names what went wrong in a shrunk schedule, and the countermeasure that fits."""

from __future__ import annotations

from stormsail.testing.explorer.moves import Ending, Line
from stormsail.testing.explorer.table import action

_ONCE = "with @once or current_step().key"
_LOCK = "await lock(key) before the first step of each saga, with wait= if the second should queue"


def countermeasure(ending: Ending) -> str:
    assert ending.problem is not None
    kind = ending.problem[0]
    if kind == "never_ends":
        return "Bound the wait: give receive() a timeout=, a loop a limit, or the saga a deadline=."
    advice = _missing_undo(ending) or _unsafe_under_fault(ending) or _race(ending)
    if advice is None and kind == "stuck":
        return "Undos and steps after the pivot must not fail for good: check before the pivot."
    return advice or _alone(ending)


def _is_undo(line: Line) -> bool:
    return line.move.subject.startswith("undo:")


def _missing_undo(ending: Ending) -> str | None:
    for line in ending.lines:
        run, subject = ending.runs.get(line.move.run), line.move.subject
        if run and line.changed and subject in run.without_undo:
            repeated = line.move.fault == "twice" or ending.switches > len(ending.runs) - 1
            if (run.status == "undone" or subject in run.cut_off) and not repeated:
                name = action(subject)
                return f"Missing undo: {name} stays when it is given up. Add @{name}.undo, or pivot() first."
    return None


def _unsafe_under_fault(ending: Ending) -> str | None:
    for move in ending.faults:
        name = action(move.subject)
        if move.fault == "late":
            return f"Late action: {name} took effect after its undo. Bar it with a version file: @once."
        undo = "undo" + move.subject.removeprefix("step")
        undos = [line for line in ending.lines if line.move.run == move.run and line.move.subject == undo]
        stuck = any(run.status == "stuck" for run in ending.runs.values())
        if move.fault == "fails" and undos and (stuck or any(line.changed for line in undos)):
            return f"Unsafe undo: that of {name} acts even if {name} never ran. Make it check, {_ONCE}."
        if move.fault == "loses_reply" and undos and (stuck or not any(line.changed for line in undos)):
            return f"Unsafe undo: that of {name} gets None when the reply is lost. Find the effect {_ONCE}."
    begun = [(line.move.run, line.move.subject) for line in ending.lines if line.move.kind == "begin"]
    for line in ending.lines if ending.faults else ():
        move = line.move
        repeats = move.fault == "twice" or begun.count((move.run, move.subject)) > 1
        if repeats and move.fault != "fails":
            return f"Unsafe to repeat: {action(move.subject)} ran twice. Make it idempotent, {_ONCE}."
    return None


def _race(ending: Ending) -> str | None:
    lines = [line for line in ending.lines if line.move.kind in ("begin", "go_on")]
    overtaken = [
        (index, line)
        for index, line in enumerate(lines[1:], 1)
        if line.move.run != lines[index - 1].move.run
        and any(e.move.run == line.move.run for e in lines[:index])
    ]
    for index, line in overtaken:
        run = line.move.run
        wrote = any(earlier.changed and earlier.move.run == run for earlier in lines[:index])
        if wrote and any(
            _is_undo(later) and later.changed and later.move.run == run for later in lines[index:]
        ):
            return (
                f"Dirty read: {lines[index - 1].move.run} built on work that {run} then undid. Do that work "
                f"after pivot() (a pessimistic view), or take a semantic lock: {_LOCK}."
            )
    for move, before in ending.splits:
        return (
            f"Lost update: {'another branch' if before.run == move.run else before.run} came between the "
            f"read and the write of {action(move.subject)}. Use a commutative update (add), reread the "
            "value (save), or make it one conditional write (transition)."
        )
    for index, line in overtaken:
        return (
            f"Lost update or stale read: {lines[index - 1].move.run} ran in the midst of {line.move.run}. "
            f"Take a semantic lock: {_LOCK}. Or have {action(line.move.subject)} check what it overwrites, "
            "with transition or save."
        )
    return None


def _alone(ending: Ending) -> str:
    if any(line.move.kind in ("signal", "cancel", "time") for line in ending.lines):
        return (
            "A signal, a cancel or a timeout came at a bad moment. Handle each outcome of the wait, and "
            "pivot() before what cannot be taken back."
        )
    if any(run.status == "undone" for run in ending.runs.values()):
        return "An undo leaves something behind. Complete it, or leave a harmless trace out of observe."
    return (
        "No run came in the midst of another. Make each right in the order shown: reread what may be stale."
    )
