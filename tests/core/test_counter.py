from noether.core.utils.training import UpdateCounter


def test_counts_are_of_finished_things():
    counter = UpdateCounter(4, 4, 6)
    seen = []
    while not counter.is_finished:
        counter.advance()
        seen.append((str(counter.cur_iteration), counter.is_full_epoch))
    assert seen[2:5] == [("E0_U3_S12", False), ("E1_U4_S16", True), ("E1_U5_S20", False)]
    assert counter.epoch_as_float == 1.5
    assert counter.cur_iteration == counter.end_iteration


def test_data_of_unknown_length_leaves_epochs_to_the_loop():
    counter = UpdateCounter(None, 2, None)
    for _ in range(3):
        counter.advance()
    assert (counter.epoch, counter.is_full_epoch, counter.is_finished) == (0, False, False)
    counter.epoch += 1
    counter.total_updates = 3
    assert (counter.epoch_as_float, counter.is_full_epoch, counter.is_finished) == (1, True, True)
    assert str(counter.end_iteration) == "U3_S6"


def test_state_holds_the_position_and_not_the_length():
    counter, longer = UpdateCounter(2, 8, 3), UpdateCounter(2, 8, 10)
    for _ in range(3):
        counter.advance()
    counter.attempts, counter.microbatches = 7, 6
    longer.load_state_dict(counter.state_dict())
    assert vars(longer) == {**vars(counter), "total_updates": 10}
