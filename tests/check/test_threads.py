import threading

from graphopt.ort.threads import side_by_side


def test_items_run_at_once_and_come_back_in_order():
    meeting = threading.Barrier(2, timeout=30)

    def square(number):
        meeting.wait()
        return number * number

    assert list(side_by_side(square, range(6), concurrency=2)) == [0, 1, 4, 9, 16, 25]


def test_what_runs_out_of_memory_in_company_runs_again_alone():
    def greedy(number):
        if number > 1 and threading.current_thread() is not threading.main_thread():
            raise MemoryError
        return number

    assert list(side_by_side(greedy, range(5), concurrency=2)) == [0, 1, 2, 3, 4]
