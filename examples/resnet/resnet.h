// ResNet-18 (He et al., 2015), with the tensor names of torchvision and timm.
#pragma once

#include <pullback/nn/init.h>
#include <pullback/nn/layers.h>
#include <pullback/pullback.h>

inline pb::Conv2d convolution(pb::Index inputs, pb::Index outputs, pb::Index kernel, pb::Index stride,
                              pb::TensorOptions options) {
  pb::Conv2d layer(inputs, outputs, kernel, options, {.stride = stride, .padding = kernel / 2, .bias = false});
  kaiming_normal_(layer.weight, {.fan = pb::Fan::out});
  return layer;
}

struct BasicBlock : pb::Module {
  BasicBlock(pb::Index inputs, pb::Index outputs, pb::Index stride, pb::TensorOptions options)
      : conv1(child("conv1", convolution(inputs, outputs, 3, stride, options))),
        conv2(child("conv2", convolution(outputs, outputs, 3, 1, options))),
        bn1(child("bn1", pb::BatchNorm(outputs, options))),
        bn2(child("bn2", pb::BatchNorm(outputs, options))) {
    if (stride == 1 && inputs == outputs) return;
    shortcut = child("downsample.0", convolution(inputs, outputs, 1, stride, options));
    shortcut_bn = child("downsample.1", pb::BatchNorm(outputs, options));
  }

  pb::Tensor operator()(const pb::Tensor& x) const {
    const pb::Tensor residual = bn2(conv2(relu(bn1(conv1(x)))));
    return relu(residual + (shortcut ? shortcut_bn(shortcut(x)) : x));
  }

  pb::Child<pb::Conv2d> conv1, conv2, shortcut;
  pb::Child<pb::BatchNorm> bn1, bn2, shortcut_bn;
};

struct ResNet18 : pb::Module {
  explicit ResNet18(pb::TensorOptions options, pb::Index classes = 1000)
      : conv1(child("conv1", convolution(3, 64, 7, 2, options))),
        bn1(child("bn1", pb::BatchNorm(64, options))),
        fc(child("fc", pb::Linear(512, classes, options))) {
    for (pb::Index stage = 1, width = 64; stage <= 4; ++stage, width *= 2) {
      const pb::Index stride = stage == 1 ? 1 : 2;
      blocks.push_back(child(pb::text("layer", stage, ".0"), BasicBlock(width / stride, width, stride, options)));
      blocks.push_back(child(pb::text("layer", stage, ".1"), BasicBlock(width, width, 1, options)));
    }
  }

  /// From images [N, 3, H, W] to logits [N, classes].
  pb::Tensor operator()(const pb::Tensor& images) const {
    pb::Tensor x = max_pool2d(relu(bn1(conv1(images))), 3, {.stride = 2, .padding = 1});
    for (const pb::Child<BasicBlock>& block : blocks) x = block(x);
    return fc(mean(x, {2, 3}));
  }

  pb::Child<pb::Conv2d> conv1;
  pb::Child<pb::BatchNorm> bn1;
  std::vector<pb::Child<BasicBlock>> blocks;
  pb::Child<pb::Linear> fc;
};
