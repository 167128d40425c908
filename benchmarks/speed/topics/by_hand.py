def test_a_step(noether_lab):
    lab = noether_lab("components.yaml")
    assert lab.loss(lab.model(), lab.batch()) > 0
