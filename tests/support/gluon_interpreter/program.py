"""One program of a launch. Its warp-specialised partitions are threads that take turns."""

import collections
import threading


class Exit(BaseException):
    """Ends a program early. Triton's interpreter would wrap an `Exception`."""


class Program:
    running = None

    def __init__(self):
        self.barriers, self.votes = [], {}
        self.dots = collections.defaultdict(list)  # each thread's wgmmas in flight
        self._turns = collections.deque([threading.current_thread()])
        self._turn_passed = threading.Condition()
        self._stalls, self._errors = 0, []

    def run(self, kernel, arguments):
        Program.running = self
        try:
            kernel(**arguments)
        except Exit:
            assert len(self._turns) == 1
        assert not any(b.copies for b in self.barriers), "a copy outlives its program"
        assert not any(self.dots.values()), "a dot outlives its program"

    def wait_until(self, is_ready):
        """Block until `is_ready()`. The others always go first, so each runs as far as it can."""
        while True:
            self._pass_turn(self._turns.rotate, -1)
            self._await_turn()
            if is_ready():
                self._stalls = 0
                return
            self._stalls += 1
            assert self._stalls <= 2 * len(self._turns), "deadlock"

    def specialise(self, partitions):
        self.partitions = len(partitions)
        others = [threading.Thread(target=self._partition, args=part) for part in partitions[1:]]
        self._turns.extend(others)
        for thread in others:
            thread.start()
        result = self._partition(*partitions[0])
        for thread in others:
            thread.join()
        self._turns.append(threading.current_thread())
        if self._errors:
            raise self._errors[0]
        return result

    def _partition(self, function, arguments):
        result = None
        try:
            self._await_turn()
            result = function(*arguments)
        except BaseException as error:
            self._errors.append(error)
        self._stalls = 0
        self._pass_turn(self._turns.popleft)
        return result

    def _pass_turn(self, change, *arguments):
        with self._turn_passed:
            change(*arguments)
            self._turn_passed.notify_all()

    def _await_turn(self):
        with self._turn_passed:
            self._turn_passed.wait_for(lambda: self._turns[0] is threading.current_thread())
        if self._errors:
            raise Exit
