"""Compares a flow's ledger with what its run says. It reads no journal."""

from collections import Counter


def _out_of_order(flow, begun, owed, unbooked):
    ids = {}
    for at, one in begun:
        if ids.setdefault(name := one["name"], one["id"]) != one["id"]:
            yield f"{name}: its undo has two ids"
        for later in flow.later[name] & owed:
            if later not in unbooked or unbooked[later][0] > at:
                yield f"{name}: its undo began before that of {later} was done"


def problems(flow, entries, state):
    """``entries`` are the flow's own, in the order that they were written."""

    def each(event):
        return [(at, one) for at, one in enumerate(entries) if one["event"] == event]

    booked, unbooked = ({one["name"]: (at, one) for at, one in each(e)} for e in ("book", "unbook"))
    for event in ("book", "unbook"):
        counts = Counter(one["name"] for _, one in each(event))
        yield from (f"{name}: {event} {n} times" for name, n in counts.items() if n > 1)
    for name, (_, one) in unbooked.items():
        if name not in booked or one["receipt"] != booked[name][1]["receipt"]:
            yield f"{name}: undone with a receipt that it did not give"
    owed = flow.undoable & booked.keys()
    yield from _out_of_order(flow, each("to unbook"), owed, unbooked)
    if undos := each("to unbook"):
        forward = each("to book") + each("book") + each("to unfold")
        if any(at > undos[0][0] for at, _ in forward):
            yield "it went forward after an undo"
    if state == "succeeded" and (unbooked or booked.keys() != flow.later.keys()):
        yield "it has succeeded, and is not fully booked"
    if state == "rolled_back" and unbooked.keys() != owed:
        yield f"it is rolled back, but for {sorted(owed ^ unbooked.keys())}"
    if sum(one["state"] == "rolled_back" for _, one in each("ended")) > (state == "rolled_back"):
        yield "on_end was told of a roll-back too often"
