"""Pretrained backbones in miniature, with random weights."""

import torch
import transformers


def save_model(folder, family="resnet", seed=0):
    """A tiny random classifier, and its own preprocessor."""
    torch.manual_seed(seed)
    square, auto = {"height": 32, "width": 32}, transformers.AutoModelForImageClassification
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"image_size": 32, "patch_size": 8, "intermediate_size": 16}
    if family == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
        processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    elif family == "mobilevit":  # which takes blue first, and does not normalise
        widths = {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 6 + [16]}
        config = transformers.MobileViTConfig(image_size=64, initializer_range=0.3, **widths)
        crop = {"height": 64, "width": 64}
        processor = transformers.MobileViTImageProcessorPil(
            size={"shortest_edge": 72}, crop_size=crop
        )
    elif family == "mae":
        config, auto = transformers.ViTMAEConfig(**sizes), transformers.AutoModel
        processor = transformers.ViTImageProcessorPil(size=square)
    elif family == "siglip":  # wide enough for its matrices to go into eight bits
        sizes |= {"hidden_size": 64, "intermediate_size": 1024, "num_hidden_layers": 2}
        config, auto = transformers.SiglipVisionConfig(**sizes), transformers.AutoModel
        processor = transformers.SiglipImageProcessorPil(size=square)
    else:
        config = transformers.ViTConfig(**sizes)
        processor = transformers.ViTImageProcessorPil(size=square)
    model = auto.from_config(config).eval()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    model.config.mask_ratio = 0.0
    return model.base_model, processor
