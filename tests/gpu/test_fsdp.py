import pytest
import torch

import nbkit
from tests.training.fsdp.test_wrap import trained
from tests.training.models import seeded_net, train

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("options", [{}, {"strategy": "ddp"}, {"cpu_offload": True}], ids=str)
def test_training_on_gpus_matches_one_process(pair, options):
    losses, *_ = pair.run(trained, **options)[0]
    whole = pair.run(lambda: nbkit.wrap_fsdp(seeded_net(), **options))[0]
    assert losses == pytest.approx(train(seeded_net(), 5), abs=1e-4)
    torch.testing.assert_close(whole.state_dict(), seeded_net().state_dict())
