# A config file of simple-device-plugin, which devlet runs as it is.
resourceName: example.com/simple-device
numberDevicesOnNode: 2
pluginName: simple-device-plugin
deviceIDPrefix: simple-device
envPrefix: SIMPLE
annotationPrefix: example.com/simple
deviceFilePrefix: ""
