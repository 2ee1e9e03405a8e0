import copy

from dra_plugin.control.lease import Lease


class Stored:
    lease = {}  # noqa: RUF012 - replaced, never changed

    def request(self, method, path, body=None, timeout_s=None):
        if method == "PUT":
            self.lease = body
        return copy.deepcopy(self.lease)


def test_one_replica_holds_it_until_it_falls_silent_or_gives_it_up():
    stored, clock, won = Stored(), [0], []
    first, second = (Lease(stored, "ns", "n", lambda n=n: won.append(n), lambda: clock[0]) for n in "ab")

    def run(seconds, *leases):
        for _ in range(seconds):
            clock[0] += 1
            for lease in leases:
                lease.step()
            assert not (first.is_held and second.is_held)
        return first.is_held, second.is_held

    assert run(60, first, second) == (True, False)
    assert run(14, second) == (False, False)
    assert run(2, second) == run(60, first, second) == (False, True)
    second.give_up()
    assert (run(1, second, first), won) == ((True, False), ["a", "b", "a"])
