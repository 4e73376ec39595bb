"""The models of models.py. Each gives the model, its inputs, and the labels of a training step.

A CPU gets pretrained weights in float32. A GPU gets random ones in bfloat16, and four layers.
"""

import torch
import transformers


def gpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2", use_cache=False)
    tokens = torch.randint(model.config.vocab_size, (2, 128))
    return model, {"input_ids": tokens}, tokens


def pretrained_bert():
    model = transformers.AutoModelForSequenceClassification.from_pretrained("google-bert/bert-base-uncased")
    tokens = torch.randint(model.config.vocab_size, (4, 128))
    mask = torch.arange(128) < torch.tensor([[128], [100], [128], [77]])
    return model, {"input_ids": tokens, "attention_mask": mask.long()}, torch.randint(2, (4,))


def pretrained_resnet18():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-18")
    return model, {"pixel_values": torch.randn(8, 3, 224, 224)}, torch.randint(1000, (8,))


def llama(layers=4, shape=(2, 2048), is_tied=False):
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=is_tied,
        use_cache=False,
    )
    tokens = torch.randint(config.vocab_size, shape)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model, {"input_ids": tokens}, tokens


def llama_token():
    model, inputs, _ = llama(shape=(1, 1))
    return model, inputs, None


def llama_decoding():
    """One token after a prompt of 128, with a static cache. The weights take 2.47 GB."""
    model, prompt, _ = llama(16, (1, 128), is_tied=True)
    inputs = {"past_key_values": transformers.StaticCache(model.config, 1024), "use_cache": True}
    with torch.no_grad():
        token = model.eval()(**prompt, **inputs).logits[:, -1:].argmax(-1)
    return model, {"input_ids": token, **inputs}, None


def bert():
    model = transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=4)).bfloat16()
    tokens = torch.randint(model.config.vocab_size, (32, 512))
    return model, {"input_ids": tokens}, tokens


def _on_images(model):
    images = torch.randn(64, 3, 224, 224, dtype=torch.bfloat16)
    return model.bfloat16(), {"pixel_values": images}, torch.randint(1000, (64,))


def vit():
    config = transformers.ViTConfig(num_hidden_layers=4, num_labels=1000)
    return _on_images(transformers.ViTForImageClassification(config))


def resnet18():
    config = transformers.ResNetConfig(
        hidden_sizes=[64, 128, 256, 512], depths=[2, 2, 2, 2], layer_type="basic", num_labels=1000
    )
    return _on_images(transformers.ResNetForImageClassification(config))


MODELS = {
    "cpu": {"gpt2": gpt2, "bert": pretrained_bert, "resnet18": pretrained_resnet18},
    "cuda": {each.__name__: each for each in (llama, llama_token, bert, vit, resnet18, llama_decoding)},
}
