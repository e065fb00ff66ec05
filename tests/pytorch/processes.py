"""Real processes for tests. They are forked, since importing PyTorch anew takes seconds."""

import logging
import multiprocessing
import threading

FORK = multiprocessing.get_context("fork")


class Child:
    """Runs `action(*args)`. A failure is printed, and ends in an EOFError from `result`."""

    def __init__(self, action, *args, daemon=True):
        self._results, sender = FORK.Pipe(duplex=False)
        self.process = FORK.Process(target=self._main, args=(sender, action, args), daemon=daemon)
        self.process.start()
        sender.close()

    @staticmethod
    def _main(sender, action, args):
        logged = []
        logging.getLogger("msprobe").addFilter(lambda record: logged.append(record.getMessage()))
        threading.excepthook = threading.__excepthook__  # pytest's would keep a failure to itself
        # On a new thread, which has none of the parent's pools and queues.
        thread = threading.Thread(target=lambda: sender.send((action(*args), logged)))
        thread.start()
        thread.join()

    def result(self):
        """What the action returned, and the log."""
        assert self._results.poll(200)
        result = self._results.recv()
        self.process.join()
        return result
