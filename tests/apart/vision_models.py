"""The table's models of timm and torchvision, which need a torch that torchvision was built for."""

import pytest
import timm
import timm.optim
import torch
import torchvision
from exactness import assert_resumes, rows, torch_run
from PIL import Image
from timm.scheduler import CosineLRScheduler
from timm.utils import ModelEmaV3
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import midrun

SMALL = {"img_size": 32, "embed_dim": 16, "num_classes": 2}
MODELS = {
    "torchvision shufflenet": lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=2),
    "torchvision mobilenet": lambda: torchvision.models.mobilenet_v3_small(num_classes=2),
    "torchvision vit": lambda: torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 16, dropout=0.1),
    "torchvision swin": lambda: torchvision.models.SwinTransformer([4, 4], 8, [2], [2], [2, 2]),
    "timm vit": lambda: timm.create_model("vit_tiny_patch16_224", depth=2, num_heads=2, drop_path_rate=0.2, **SMALL),
    "timm eva": lambda: timm.create_model("eva02_tiny_patch14_224", depth=2, num_heads=2, patch_size=8, **SMALL),
    "timm efficientnet": lambda: timm.create_model("test_efficientnet"),
    "timm convnext": lambda: timm.create_model("test_convnext"),
    "timm nfnet": lambda: timm.create_model("test_nfnet"),
    "timm levit": lambda: timm.create_model("levit_128s", img_size=32),
}


def images():
    return torch.randn(2, 3, 32, 32)


@pytest.mark.parametrize("name", rows(MODELS, ["torchvision swin", "timm vit", "timm efficientnet"]))
def test_model(tmp_path, name):
    def build():
        model = MODELS[name]()

        def evaluate(step):
            with torch.no_grad():
                model.eval()(images())
            model.train()

        return torch_run(model, batch=images, before=evaluate, loss=lambda x: (model(x) - 1).square().mean())

    assert_resumes(tmp_path, build, stops=(1, 3, 4))


def test_timms_optimizer_scheduler_and_average(tmp_path):
    def build():
        model = MODELS["timm vit"]()
        opt = timm.optim.create_optimizer_v2(model, "lookahead_adamw", lr=0.01)
        sched, ema = CosineLRScheduler(opt, 9, warmup_t=2, t_in_epochs=False), ModelEmaV3(model, use_warmup=True)
        state, train = torch_run(
            model, opt, images, lambda step: (sched.step_update(step), ema.update(model, step)), sched=sched, ema=ema
        )
        return state, lambda *arguments: (train(*arguments), ema.module.head.weight.clone())

    assert_resumes(tmp_path, build, stops=(1, 4, 7, 14))


def test_an_image_folder_with_augmentation(tmp_path):
    for n in range(6):
        (folder := tmp_path / f"images/{n % 2}").mkdir(parents=True, exist_ok=True)
        Image.effect_noise((8, 8), 50).save(folder / f"{n}.png")

    def build():
        transform = v2.Compose([v2.RandAugment(), v2.RandomResizedCrop(4), v2.ToImage()])
        loader = midrun.resumable(
            DataLoader(torchvision.datasets.ImageFolder(tmp_path / "images", transform), 2, True, num_workers=1)
        )
        batches = (batch[0].tolist() for _ in range(9) for batch in loader)
        return {"data": loader}, lambda *_: next(batches)

    assert_resumes(tmp_path / "run", build)
