"""What the demo shows. Each scene checks its outcome against what the tasks really did."""

from collections import Counter

from failwell.demo.job import Job
from failwell.demo.stage import Stage, expect
from failwell.demo.world import COURIER, LEDGER, Unavailable, World, bank_of, payments_of
from failwell.errors import Stopped

SOUTH = "South Bank"
CHAIN = "(fetch.s({}) | store.s() | notify.s()).on_error(alert.s())"


def chain_succeeds(stage: Stage, job: Job, world: World) -> None:
    stage.scene("A chain succeeds", CHAIN.format(101))
    run, value = stage.play(job.sync(101).delay())
    total = sum(payments_of(101))
    expect("the run", run.state, "succeeded")
    expect("its value", value, f"synced ${total}")
    expect(
        "the work", world.news(), Counter([("download", 101), ("book", total), ("notify", total)])
    )


def chain_fails(stage: Stage, job: Job, world: World) -> None:
    stage.scene("The ledger is down: the chain fails, and its errback runs", CHAIN.format(102))
    world.take_down(LEDGER)
    run, error = stage.play(job.sync(102).delay())
    alert = f"store failed: {LEDGER} does not answer"
    expect("the steps", [step.state for step in run.steps], ["succeeded", "failed", "skipped"])
    expect("the error", type(error), Unavailable)
    expect("the work", world.news(), Counter([("download", 102), ("alert", alert)]))
    stage.say(f"alert ran once, and heard that {alert}")
    world.mend()


def chain_stops(stage: Stage, job: Job, world: World) -> None:
    stage.scene("Access is revoked: the chain stops cleanly", CHAIN.format(104))
    world.revoke(104)
    run, error = stage.play(job.sync(104).delay())
    expect("the steps", [step.state for step in run.steps], ["stopped", "skipped", "skipped"])
    expect("the error", type(error), Stopped)
    expect("the work", world.news(), Counter([("download", 104)]))
    lines = [line for line in stage.worker.log().splitlines() if run.steps[0].id in line]
    expect("the number of log lines", len(lines), 1)
    stage.say("fetch has stop_on=AccessRevoked, so it cost one log line and no errback.")
    world.mend()


def chord_resumes(stage: Stage, job: Job, world: World) -> None:
    accounts = [111, 112, 113]
    stage.scene(
        "One bank is down: a chord fails, and is resumed",
        f"chord([fetch.s(n) for n in {accounts}], add_up.s())",
    )
    world.take_down(SOUTH)
    run, error = stage.play(job.statement(accounts).delay())
    expect("the steps", run.counts, {"succeeded": 2, "failed": 1, "skipped": 1})
    # Celery gives the member's own error, or a ChordError that it caused.
    expect("the error", type(getattr(error, "__cause__", None) or error), Unavailable)
    expect("the work", world.news(), Counter(("download", account) for account in accounts))
    world.mend()
    run, value = stage.resume(run, f"{SOUTH} is back.")
    expect("the resumed run", run.state, "succeeded")
    expect("its value", value, sum(sum(payments_of(account)) for account in accounts))
    expect("the repeated work", world.news(), Counter([("download", 113)]))
    stage.say("Only account 113 was fetched again.")


def loop_goes_on(stage: Stage, job: Job, world: World) -> None:
    accounts, revoked = range(201, 231), (205, 218)
    southern = [account for account in accounts if bank_of(account) == SOUTH]
    stage.scene(
        f"A loop over {len(accounts)} accounts: one bad item costs one item",
        "for item in failwell.each(accounts, checkpoint=True): ...",
    )
    world.revoke(*revoked)
    world.take_down(SOUTH)
    run, synced = stage.play(job.sync_all.delay(accounts[0], accounts[-1]))
    step = run.steps[0]
    expect("the run", run.state, "partial")
    expect("its value", synced, len(accounts) - len(revoked) - len(southern))
    expect("the failed items", [int(item.key) for item in step.failed_items], southern)
    expect("the stopped items", step.items["stopped"], len(revoked))
    expect("the downloads", _downloads(world), list(accounts))
    stage.say(f"{synced} synced, {len(revoked)} revoked and so stopped, {len(southern)} failed.")
    world.mend()
    run, _ = stage.resume(run, f"{SOUTH} is back.", show_value=False)
    expect("the resumed run", run.state, "succeeded")
    expect("the repeated downloads", _downloads(world), southern)
    stage.say(f"Only accounts {', '.join(map(str, southern))} were synced again.")


def order_rolls_back(stage: Stage, job: Job, world: World) -> None:
    stage.scene(
        "An order cannot be shipped: its payment is refunded, once",
        "failwell.undoable(charge.s(7), undo=refund.s()) | ship.s()",
    )
    world.take_down(COURIER)
    run, _ = stage.play(result := job.order(7).delay())
    expect("the work", world.news(), Counter([("charge", "payment-7")]))
    run = stage.roll_back(run, result, "The customer will not wait.")
    expect("the run", run.state, "rolled_back")
    world.mend()
    expect("a resume's refusal", "rolled back" in str(stage.refusal_to_resume(run)), True)
    expect("the work", world.news(), Counter([("refund", "payment-7")]))
    stage.say("The courier is back, but a resume is refused: a refunded order is never shipped.")


def _downloads(world: World) -> list[int | str]:
    return [detail for event, detail in world.news().elements() if event == "download"]


SCENES = (chain_succeeds, chain_fails, chain_stops, chord_resumes, loop_goes_on, order_rolls_back)


def leave_work_to_resume(stage: Stage, job: Job, world: World) -> None:
    """For the dashboard: runs that went wrong for a cause that has since gone away."""
    stage.scene("Another outage, for you to clear up")
    world.take_down(SOUTH)
    workflows = [job.sync(account) for account in range(303, 363, 10)]
    workflows += [job.statement([411, 412, 413, 414]) | job.notify.s(), job.sync_all.s(501, 540)]
    results = [workflow.delay() for workflow in workflows]
    states = Counter(stage.ended(result).state for result in results)
    expect("the runs", states, Counter(failed=len(workflows) - 1, partial=1))
    world.mend()
    stage.say(f"{len(workflows)} more runs met {SOUTH} while it was down. It is back, and the")
    stage.say("worker is still running, so Resume in the dashboard will finish them.")
