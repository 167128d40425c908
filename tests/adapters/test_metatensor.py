CONFIG = """
datasets:
  train: {kind: atoms.Molecules, pipeline: atoms.join}
model: {kind: atoms.Charges, optimizer_config: {kind: torch.optim.Adam, lr: 0.01}}
trainer: {loss: atoms.error}
"""


def test_tensor_maps_go_in_and_out(project):
    assert "smoke::resumes" in project.write(CONFIG).green().passed
    assert project.develop()[0] == 0
    assert project.train().counter.update == 4


def test_a_batch_may_be_one_tensor_map(project):
    project.write(CONFIG.replace("Molecules", "Features").replace("Charges", "Charges, outputs: 3")).green()


def test_a_block_that_takes_the_wrong_layer_is_one_failure(project):
    project.write(CONFIG.replace("Charges", "Charges, skips_oxygen: true"))
    assert "layers.1.weight" in project.one_failure("trainer::gradient_coverage")
