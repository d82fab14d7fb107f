"""A simulated disk, which decides when each commit of a node is written and when the node learns of it."""

from qmgr.store.commits import Commit, InlineExecutor


class Disk(InlineExecutor):
    """Runs commits in any order, each after a random delay, and reports them as done in order, at distinct times."""

    def __init__(self, scheduler, on_commit_done):
        self._scheduler = scheduler
        self._on_commit_done = on_commit_done
        #: The longest delay of a commit in seconds. With 0, a commit that overlaps no other runs inline.
        self.max_delay = 0.0
        #: For each commit that is not done: whether it has run.
        self._has_run: dict[Commit, bool] = {}
        self._last_done_at = 0.0

    def start_commit(self, commit: Commit):
        if not self.max_delay and not self._has_run:
            super().start_commit(commit)
            return
        scheduler, random = self._scheduler, self._scheduler.random
        self._has_run[commit] = False
        self._last_done_at = max(scheduler.now + random.uniform(0, self.max_delay), self._last_done_at) + 1e-5
        scheduler.call_at(random.uniform(scheduler.now, self._last_done_at), self._run_commit, commit)
        scheduler.call_at(self._last_done_at, self._report_commit, commit)

    def wait_for_commit(self, commit: Commit):
        self._run_commit(commit)
        self._has_run.pop(commit, None)
        commit.is_done = True

    def lose_power(self):
        """Drop the commits that have not run, and return them."""
        dropped_commits = [commit for commit, has_run in self._has_run.items() if not has_run]
        self._has_run = {}
        return dropped_commits

    def _run_commit(self, commit: Commit):
        if self._has_run.get(commit) is False:
            self._has_run[commit] = True
            commit.run()

    def _report_commit(self, commit: Commit):
        if commit in self._has_run:
            self.wait_for_commit(commit)
            self._on_commit_done()
