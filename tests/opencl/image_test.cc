// Hands Image2DPack4 buffers to a real OpenCL image, with the width, height and pitch that their
// layout reports, and has a kernel read the pixels back.

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <memory>
#include <numeric>
#include <vector>

#include "kiln/ops/pack/relayout.h"
#include "kiln/tests/support/status_matchers.h"

namespace kiln {
namespace {

constexpr const char* kSource = R"(
  kernel void read_pixels(read_only image2d_t image, global float4* pixels) {
    const int2 at = (int2)(get_global_id(0), get_global_id(1));
    pixels[at.y * get_image_width(image) + at.x] = read_imagef(image, at);
  })";

cl_device_id FindDeviceWithImages() {
  std::array<cl_platform_id, 8> platforms{};
  if (clGetPlatformIDs(platforms.size(), platforms.data(), nullptr) != CL_SUCCESS) return nullptr;
  for (cl_platform_id platform : platforms) {
    cl_device_id device = nullptr;
    cl_bool has_images = CL_FALSE;
    if (platform != nullptr &&
        clGetDeviceIDs(platform, CL_DEVICE_TYPE_CPU, 1, &device, nullptr) == CL_SUCCESS) {
      clGetDeviceInfo(device, CL_DEVICE_IMAGE_SUPPORT, sizeof(has_images), &has_images, nullptr);
    }
    if (has_images == CL_TRUE) return device;
  }
  return nullptr;
}

// A failed call gives null, which fails every later call that is checked.
template <typename Object>
auto Own(Object* object, cl_int (*release)(Object*)) {
  return std::unique_ptr<Object, decltype(release)>(object, release);
}

void ReadPixels(cl_context context, cl_command_queue queue, cl_kernel kernel,
                const MutableView& view, std::vector<float>& pixels) {
  const cl_image_format format = {CL_RGBA, CL_FLOAT};
  const cl_image_desc description = {
      .image_type = CL_MEM_OBJECT_IMAGE2D,
      .image_width = static_cast<size_t>(ValueOf(view.layout().ImageWidth())),
      .image_height = static_cast<size_t>(ValueOf(view.layout().ImageHeight())),
      .image_row_pitch = static_cast<size_t>(ValueOf(view.layout().ImagePitch()))};
  const std::array size = {description.image_width, description.image_height};
  pixels.resize(size[0] * size[1] * TensorFormat::kPixelElements);
  const size_t bytes = pixels.size() * sizeof(float);

  const auto image = Own(clCreateImage(context, CL_MEM_READ_ONLY | CL_MEM_USE_HOST_PTR, &format,
                                       &description, view.data(), nullptr),
                         clReleaseMemObject);
  const auto output =
      Own(clCreateBuffer(context, CL_MEM_WRITE_ONLY, bytes, nullptr, nullptr), clReleaseMemObject);
  const std::array arguments = {image.get(), output.get()};
  for (cl_uint i = 0; i < arguments.size(); ++i) {
    ASSERT_NE(arguments[i], nullptr);
    ASSERT_EQ(clSetKernelArg(kernel, i, sizeof(cl_mem), static_cast<const void*>(&arguments[i])),
              CL_SUCCESS);
  }
  // One work-group size, so that the kernel is compiled once.
  constexpr std::array<size_t, 2> kGroup = {1, 1};
  ASSERT_EQ(clEnqueueNDRangeKernel(queue, kernel, 2, nullptr, size.data(), kGroup.data(), 0,
                                   nullptr, nullptr),
            CL_SUCCESS);
  ASSERT_EQ(clEnqueueReadBuffer(queue, output.get(), CL_TRUE, 0, bytes, pixels.data(), 0, nullptr,
                                nullptr),
            CL_SUCCESS);
}

TEST(OpenClNativeTest, AnImageShowsTheTensorsElementsAsPixels) {
  cl_device_id device = FindDeviceWithImages();
  if (device == nullptr) GTEST_SKIP() << "Skipping the OpenCL test: install pocl-opencl-icd";
  const auto context =
      Own(clCreateContext(nullptr, 1, &device, nullptr, nullptr, nullptr), clReleaseContext);
  const auto queue =
      Own(clCreateCommandQueue(context.get(), device, 0, nullptr), clReleaseCommandQueue);
  const char* source = kSource;
  const auto program =
      Own(clCreateProgramWithSource(context.get(), 1, &source, nullptr, nullptr), clReleaseProgram);
  ASSERT_EQ(clBuildProgram(program.get(), 1, &device, "", nullptr, nullptr), CL_SUCCESS);
  const auto kernel = Own(clCreateKernel(program.get(), "read_pixels", nullptr), clReleaseKernel);

  std::vector<float> values(size_t{2} * 3 * 5 * 4);
  std::iota(values.begin(), values.end(), 1.0F);
  for (const ImageDevice rules : {ImageDevice{64}, {256}, {16, ImageDevice::Vendor::kMali}}) {
    for (int axis = 1; axis <= 3; ++axis) {
      Tensor tensor = ValueOf(Relayout(ViewNd(values.data(), {2, 3, 5, 4}),
                                       ValueOf(TensorFormat::Image2DPack4(axis, rules))));
      SCOPED_TRACE(tensor.ToString());
      ASSERT_GT(ValueOf(tensor.layout().ContiguousCount()), std::ssize(values))
          << "rows need padding";
      std::vector<float> pixels;
      ReadPixels(context.get(), queue.get(), kernel.get(), ValueOf(tensor.MutableView()), pixels);
      EXPECT_EQ(pixels, values);
    }
  }
}

}  // namespace
}  // namespace kiln
