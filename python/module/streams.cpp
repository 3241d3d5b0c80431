#include "python/module/module.hpp"

namespace drv_gpu_lib::python {

void BindStreams(nb::module_& module) {
    const auto stream = nb::arg("stream").none() = nb::none();
    nb::class_<Event>(module, "Event", "A point in a stream's work.")
        .def("wait", &Event::Wait, WithoutGil())
        .def("is_ready", &Event::IsReady)
        .def("seconds_since", &Event::GetSecondsSince, nb::arg("start"), WithoutGil());

    nb::class_<Stream>(module, "Stream", "An in-order queue of work on one device.")
        .def_prop_ro("handle", [](const Stream& self) { return ToNumber(self.GetNative()); })
        .def("synchronize", &Stream::Synchronize, WithoutGil())
        .def("is_idle", &Stream::IsIdle, WithoutGil())
        .def("record", &Stream::Record)
        .def("wait_for", &Stream::WaitFor, nb::arg("event"), WithoutGil());

    nb::class_<SharedEvent>(module, "SharedEvent")
        .def(
            "record", [](const SharedEvent& self, const Stream* on) { self.Record(Name(on)); },
            stream)
        .def(
            "enqueue_wait",
            [](const SharedEvent& self, const Stream* on) { self.EnqueueWait(Name(on)); }, stream)
        .def("wait", &SharedEvent::Wait, WithoutGil())
        .def("is_ready", &SharedEvent::IsReady)
        .def(
            "send", [](const SharedEvent& self, int socket) { SendEvent(socket, self); },
            WithoutGil());
}

}  // namespace drv_gpu_lib::python
