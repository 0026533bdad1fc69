"""Every tensor that the stages read: its name and shape in transformers' layout, and in Meta's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from sam3_triton.contract import CLICK_MASKS, MEMORY_WIDTH
from sam3_triton.network.config import Config, HeadConfig

Part = Literal["backbone", "detector", "mask head", "click decoder", "video tracker"]
Shape = tuple[int, ...]


class Placement(NamedTuple):
    """The tensor is made by cutting each of `sources`, and joining the pieces."""

    part: Part
    name: str
    shape: Shape
    sources: tuple[str, ...]
    source_shape: Shape
    cut: tuple[slice, ...] = ()

    def unconverted(self) -> "Placement":
        """In a file that has transformers' layout already."""
        return Placement(self.part, self.name, self.shape, (self.name,), self.shape)


@dataclass(frozen=True)
class _Module:
    """One module under both its names. Its methods list its tensors in `found`."""

    found: list[Placement]
    part: Part
    ours: str = ""
    metas: str = ""

    def __call__(self, ours: str, metas: str | None = None) -> "_Module":
        metas = ours if metas is None else metas
        ours, metas = (f"{name}." if name else "" for name in (ours, metas))
        return replace(self, ours=self.ours + ours, metas=self.metas + metas)

    def made(
        self, ours: str, shape: Shape, metas: Sequence[str], stored: Shape, *cut: slice
    ) -> None:
        sources = tuple(self.metas + name for name in metas)
        self.found.append(Placement(self.part, self.ours + ours, shape, sources, stored, cut))

    def tensor(self, ours: str, metas: str, *shape: int) -> None:
        self.made(ours, shape, [metas], shape)

    def weight(self, *shape: int) -> None:
        self.tensor("weight", "weight", *shape)

    def layer(self, outputs: int, *inputs: int) -> None:
        """A linear layer, a convolution or, with no inputs, a norm."""
        self.weight(outputs, *inputs)
        self.tensor("bias", "bias", outputs)

    def doubling(self, inputs: int, outputs: int) -> None:
        self.weight(inputs, outputs, 2, 2)
        self.tensor("bias", "bias", outputs)

    def perceptron(self, *widths: int, names: Sequence[str] = ()) -> None:
        for n in range(len(widths) - 1):
            name = names[n] if names else f"layer{n + 1}"
            self(name, f"layers.{n}").layer(widths[n + 1], widths[n])

    def head(self, inputs: int, inner: int, outputs: int, depth: int = 3) -> None:
        names = ["proj_in", *(f"layers.{n}" for n in range(depth - 2)), "proj_out"]
        self.perceptron(inputs, *[inner] * (depth - 1), outputs, names=names)

    def mlp(self, width: int, inner: int, first: str = "linear1", second: str = "linear2") -> None:
        self("mlp.fc1", first).layer(inner, width)
        self("mlp.fc2", second).layer(width, inner)

    def norms(self, width: int, count: int, metas: str = "norm") -> None:
        for n in range(1, count + 1):
            self(f"layer_norm{n}", f"{metas}{n}").layer(width)

    def fused_attention(
        self, width: int, fused: str = "in_proj_", output: Sequence[str] = ("o_proj", "out_proj")
    ) -> None:
        for n, letter in enumerate("qkv"):
            rows = slice(n * width, (n + 1) * width)
            for kind, inputs in (("weight", [width]), ("bias", [])):
                shape, stored = (width, *inputs), (3 * width, *inputs)
                self.made(f"{letter}_proj.{kind}", shape, [fused + kind], stored, rows)
        self(*output).layer(width, width)

    def attention(self, width: int, inner: int, other: int) -> None:
        for letter, inputs in zip("qkv", (width, other, other), strict=True):
            self(f"{letter}_proj").layer(inner, inputs)
        self("o_proj", "out_proj").layer(width, inner)


def places(config: Config, multiplex: bool = False) -> list[Placement]:
    """Meta's names are those of `naming.plain_name`. SAM 3.1 is `multiplex`."""
    found: list[Placement] = []
    detector, tracker = _Module(found, "detector"), ("tracker_model", "tracker")
    vision, neck = "backbone.vision_backbone", "interactive_convs" if multiplex else "sam2_convs"
    _backbone(_Module(found, "backbone")("vision_encoder.backbone", f"{vision}.trunk"), config)
    _neck(detector("vision_encoder.neck.fpn_layers", f"{vision}.convs"), config)
    _text(detector("", "backbone.language_backbone"), config)
    _geometry(detector("geometry_encoder"), config)
    _encoder_layers(detector("detr_encoder.layers", "transformer.encoder.layers"), config.fusion)
    _queries(detector("detr_decoder", "transformer.decoder"), config)
    _scorer(detector("dot_product_scoring", "dot_prod_scoring"), config)
    _mask_head(_Module(found, "mask head")("mask_decoder", "segmentation_head"), config)
    clicks = _Module(found, "click decoder")
    _neck(clicks("tracker_neck.fpn_layers", f"{vision}.{neck}"), config)
    _click_prompts(clicks(*tracker), config, multiplex)
    decoder = "interactive_" * multiplex + "sam_mask_decoder"
    _click_decoder(clicks(*tracker)("mask_decoder", decoder), config)
    if not multiplex:
        for add in (_following, _memory_encoder, _memory_attention):
            add(_Module(found, "video tracker")(*tracker), config)
    return found


def _backbone(m: _Module, config: Config) -> None:
    own = config.backbone
    width, patch = own.hidden_size, own.patch_size
    m("embeddings.patch_embeddings.projection", "patch_embed.proj").weight(width, 3, patch, patch)
    count = (own.pretrain_image_size // patch) ** 2
    shape, with_class = (1, count, width), (1, count + 1, width)
    cut = slice(None), slice(1, None)
    m.made("embeddings.position_embeddings", shape, ["pos_embed"], with_class, *cut)
    m("layer_norm", "ln_pre").layer(width)
    for n in range(own.num_hidden_layers):
        block = m(f"layers.{n}", f"blocks.{n}")
        block.norms(width, 2)
        block("attention", "attn").fused_attention(width, "qkv.", ("o_proj", "proj"))
        block.mlp(width, own.intermediate_size, "mlp.fc1", "mlp.fc2")


def _neck(m: _Module, config: Config) -> None:
    channels, width = config.backbone.hidden_size, config.width
    m("0")("scale_layers.0", "dconv_2x2_0").doubling(channels, channels // 2)
    m("0")("scale_layers.2", "dconv_2x2_1").doubling(channels // 2, channels // 4)
    m("1")("scale_layers.0", "dconv_2x2").doubling(channels, channels // 2)
    for n in range(3):
        m(str(n))("proj1", "conv_1x1").layer(width, channels >> (2 - n), 1, 1)
        m(str(n))("proj2", "conv_3x3").layer(width, width, 3, 3)


def _text(m: _Module, config: Config) -> None:
    own, width = config.text, config.text.hidden_size
    m("text_projection", "resizer").layer(config.width, width)
    m = m("text_encoder.text_model", "encoder")
    m("embeddings.token_embedding", "token_embedding").weight(own.vocab_size, width)
    length = own.max_position_embeddings
    m.tensor("embeddings.position_embedding.weight", "positional_embedding", length, width)
    m("final_layer_norm", "ln_final").layer(width)
    for n in range(own.num_hidden_layers):
        layer = m(f"encoder.layers.{n}", f"transformer.resblocks.{n}")
        layer.norms(width, 2, "ln_")
        layer("self_attn", "attn").fused_attention(width, output=["out_proj"])
        layer.mlp(width, own.intermediate_size, "mlp.c_fc", "mlp.c_proj")


def _geometry(m: _Module, config: Config) -> None:
    width, bins = config.width, config.geometry.roi_size
    m("label_embed").weight(2, width)
    m("cls_embed").weight(1, width)
    m("boxes_direct_project").layer(width, 4)
    m("boxes_pool_project").layer(width, width, bins, bins)
    m("boxes_pos_enc_project").layer(width, width + 2)
    m("final_proj").layer(width, width)
    m("vision_layer_norm", "img_pre_norm").layer(width)
    m("prompt_layer_norm", "norm").layer(width)
    m("output_layer_norm", "encode_norm").layer(width)
    _encoder_layers(m("layers", "encode"), config.geometry)


def _encoder_layers(m: _Module, own: HeadConfig) -> None:
    for layer in map(m, map(str, range(own.num_layers))):
        layer.norms(own.hidden_size, 3)
        layer("self_attn").fused_attention(own.hidden_size)
        layer("cross_attn", "cross_attn_image").fused_attention(own.hidden_size)
        layer.mlp(own.hidden_size, own.intermediate_size)


def _queries(m: _Module, config: Config) -> None:
    own, width = config.queries, config.width
    m("presence_token").weight(1, width)
    m("query_embed").weight(own.num_queries, width)
    m("reference_points").weight(own.num_queries, 4)
    m("ref_point_head").perceptron(2 * width, width, width)
    for axis in "xy":
        edges = m(f"box_rpb_embed_{axis}", f"boxRPB_embed_{axis}")
        edges.perceptron(2, width, own.num_attention_heads)
    m("output_layer_norm", "norm").layer(width)
    m("box_head", "bbox_embed").perceptron(width, width, width, 4)
    m("presence_layer_norm", "presence_token_out_norm").layer(width)
    m("presence_head", "presence_token_head").perceptron(width, width, width, 1)
    for n in range(own.num_layers):
        layer = m(f"layers.{n}")
        for ours, metas, norm in (
            ("self_attn", "self_attn", "norm2"),
            ("text_cross_attn", "ca_text", "catext_norm"),
            ("vision_cross_attn", "cross_attn", "norm1"),
        ):
            layer(ours, metas).fused_attention(width)
            layer(f"{ours}_layer_norm", norm).layer(width)
        layer.mlp(width, own.intermediate_size)
        layer("mlp_layer_norm", "norm3").layer(width)


def _scorer(m: _Module, config: Config) -> None:
    width = config.width
    m("text_mlp", "prompt_mlp").perceptron(width, config.queries.intermediate_size, width)
    m("text_mlp_out_norm", "prompt_mlp.out_norm").layer(width)
    m("text_proj", "prompt_proj").layer(width, width)
    m("query_proj", "hs_proj").layer(width, width)


def _mask_head(m: _Module, config: Config) -> None:
    width = config.width
    m("prompt_cross_attn", "cross_attend_prompt").fused_attention(width)
    m("prompt_cross_attn_norm", "cross_attn_norm").layer(width)
    for n in range(2):
        m(f"pixel_decoder.conv_layers.{n}").layer(width, width, 3, 3)
        m(f"pixel_decoder.norms.{n}").layer(width)
    for n in range(3):
        m("mask_embedder", "mask_predictor.mask_embed")(f"layers.{n}").layer(width, width)
    m("instance_projection", "instance_seg_head").layer(width, width, 1, 1)
    m("semantic_projection", "semantic_seg_head").layer(1, width, 1, 1)


def _click_prompts(m: _Module, config: Config, multiplex: bool) -> None:
    width, prompts = config.width, "interactive_" * multiplex + "sam_prompt_encoder"
    m.tensor("no_memory_embedding", "interactivity_" * multiplex + "no_mem_embed", 1, 1, width)
    rates = f"{prompts}.pe_layer.positional_encoding_gaussian_matrix"
    for owner in ("shared_image_embedding", "prompt_encoder.shared_embedding"):
        m.tensor(f"{owner}.positional_embedding", rates, 2, width // 2)
    m = m("prompt_encoder", prompts)
    kinds = [f"point_embeddings.{n}.weight" for n in range(4)]
    m.made("point_embed.weight", (4, width), kinds, (1, width))
    m("not_a_point_embed").weight(1, width)
    m("no_mask_embed").weight(1, width)


def _click_decoder(m: _Module, config: Config) -> None:
    own, width = config.clicks, config.width
    narrow = width // own.attention_downsample_rate
    for name, count in (("obj_score_token", 1), ("iou_token", 1), ("mask_tokens", CLICK_MASKS)):
        m(name).weight(count, width)
    for n in range(own.num_hidden_layers):
        layer = m(f"transformer.layers.{n}")
        layer.norms(width, 4)
        layer("self_attn").attention(width, width, width)
        layer("cross_attn_token_to_image").attention(width, narrow, width)
        layer("cross_attn_image_to_token").attention(width, narrow, width)
        layer("mlp.proj_in", "mlp.lin1").layer(own.mlp_dim, width)
        for extra in range(own.num_hidden_layers - 2):  # only transformers has these
            layer(f"mlp.layers.{extra}").layer(own.mlp_dim, own.mlp_dim)
        layer("mlp.proj_out", "mlp.lin2").layer(width, own.mlp_dim)
    m("transformer.final_attn_token_to_image").attention(width, narrow, width)
    m("transformer")("layer_norm_final_attn", "norm_final_attn").layer(width)
    m("conv_s0").layer(width // 8, width, 1, 1)
    m("conv_s1").layer(width // 4, width, 1, 1)
    m("upscale_conv1", "output_upscaling.0").doubling(width, width // 4)
    m("upscale_layer_norm", "output_upscaling.1").layer(width // 4)
    m("upscale_conv2", "output_upscaling.3").doubling(width // 4, width // 8)
    for n in range(CLICK_MASKS):
        m(f"output_hypernetworks_mlps.{n}").head(width, width, width // 8)
    m("iou_prediction_head").head(width, own.iou_head_hidden_dim, CLICK_MASKS, own.iou_head_depth)


def _following(m: _Module, config: Config) -> None:
    width, inner = config.width, config.memory.mask_input_channels
    m("mask_decoder", "sam_mask_decoder")("pred_obj_score_head").head(width, width, 1)
    m("object_pointer_proj", "obj_ptr_proj").head(width, width, width)
    m.tensor("no_object_pointer", "no_obj_ptr", 1, width)
    m("mask_downsample").layer(1, 1, 4, 4)
    m = m("prompt_encoder.mask_embed", "sam_prompt_encoder.mask_downscaling")
    m("conv1", "0").layer(inner // 4, 1, 2, 2)
    m("layer_norm1", "1").layer(inner // 4)
    m("conv2", "3").layer(inner, inner // 4, 2, 2)
    m("layer_norm2", "4").layer(inner)
    m("conv3", "6").layer(width, inner, 1, 1)


def _memory_encoder(m: _Module, config: Config) -> None:
    own, width, channels = config.memory, config.width, 1
    if own.enable_occlusion_spatial_embedding:
        m.tensor("occlusion_spatial_embedding_parameter", "no_obj_embed_spatial", 1, MEMORY_WIDTH)
    m = m("memory_encoder", "maskmem_backbone")
    m("feature_projection", "pix_feat_proj").layer(width, width, 1, 1)
    m("projection", "out_proj").layer(MEMORY_WIDTH, width, 1, 1)
    shrink, stride = m("mask_downsampler", "mask_downsampler.encoder"), own.mask_downsampler_stride
    steps = round(math.log(own.mask_downsampler_total_stride, stride))
    for n in range(steps):
        inputs, channels, side = channels, channels * stride**2, own.mask_downsampler_kernel_size
        shrink(f"layers.{n}.conv", str(3 * n)).layer(channels, inputs, side, side)
        shrink(f"layers.{n}.layer_norm", str(3 * n + 1)).layer(channels)
    shrink("final_conv", str(3 * steps)).layer(width, channels, 1, 1)
    for n in range(own.memory_fuser_num_layers):
        block, side = m("memory_fuser", "fuser")(f"layers.{n}"), own.memory_fuser_kernel_size
        block("depthwise_conv", "dwconv").layer(width, 1, side, side)
        block("layer_norm", "norm").layer(width)
        block("pointwise_conv1", "pwconv1").layer(own.memory_fuser_intermediate_dim, width)
        block("pointwise_conv2", "pwconv2").layer(width, own.memory_fuser_intermediate_dim)
        block.tensor("scale", "gamma", width)


def _memory_attention(m: _Module, config: Config) -> None:
    own, width = config.memory, config.width
    times = config.tracker.num_maskmem, 1, 1, MEMORY_WIDTH
    m.tensor("memory_temporal_positional_encoding", "maskmem_tpos_enc", *times)
    if own.enable_temporal_pos_encoding_for_object_pointers:
        pointers = m("temporal_positional_encoding_projection_layer", "obj_ptr_tpos_proj")
        pointers.layer(MEMORY_WIDTH, width)
    m = m("memory_attention", "transformer.encoder")
    m("layer_norm", "norm").layer(width)
    for n in range(own.memory_attention_num_layers):
        layer, inner = m(f"layers.{n}"), own.memory_attention_feed_forward_hidden_size
        layer.norms(width, 3)
        layer("self_attn").attention(width, width, width)
        layer("cross_attn_image").attention(width, width, MEMORY_WIDTH)
        layer("linear1").layer(inner, width)
        layer("linear2").layer(width, inner)
