"""The hooks that run in a forked child."""

import gc
import sys
import weakref

from mmproc import forks


def test_hooks_of_the_living_run_in_order_and_keep_nothing_alive(monkeypatch):
    monkeypatch.setattr(forks, "_hooks", {})
    calls = []

    class Holder:
        def renew(self):
            calls.append(self)

    def function():
        calls.append("function")

    kept, dropped = Holder(), Holder()
    for hook in (kept.renew, dropped.renew, function):
        forks.after_fork(hook)
    reference = weakref.ref(dropped)
    del dropped
    forks._run_hooks()
    assert reference() is None and calls == [kept, "function"] and len(forks._hooks) == 2


def test_an_object_may_die_with_its_class_as_at_exit(monkeypatch):
    complaints = []
    monkeypatch.setattr(sys, "unraisablehook", complaints.append)

    class Holder:
        pass

    gc.collect()
    holder = Holder()
    holder.cycle = holder
    Holder.renew = lambda self: None  # made after the object, so the collector comes to it second
    forks.after_fork(holder.renew)
    del holder, Holder
    gc.collect()
    assert not complaints
