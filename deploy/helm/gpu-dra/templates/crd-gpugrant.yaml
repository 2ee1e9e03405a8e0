# A template, so that an upgrade updates it.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpugrants.gpu.deckhouse.io
  labels: {{- include "gpu-dra.labels" . | nindent 4 }}
  annotations:
    # Administrators write the objects. A later release of the same name and namespace takes it over.
    helm.sh/resource-policy: keep
spec:
  group: gpu.deckhouse.io
  scope: Cluster
  names: {kind: GPUGrant, listKind: GPUGrantList, singular: gpugrant, plural: gpugrants}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Namespaces, type: string, jsonPath: .spec.namespaces}
        - {name: Exclusive, type: boolean, jsonPath: .spec.exclusive}
        - {name: Cards, type: integer, jsonPath: .status.cards}
        - {name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].message'}
        - {name: Selector, type: string, jsonPath: .spec.selector, priority: 1}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Who may use the PhysicalGPU of the same name, or those that spec.selector matches.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [namespaces]
              x-kubernetes-validations:
                # So two writers who both want a card to themselves cannot both succeed.
                - rule: "!self.?exclusive.orValue(false) || size(self.namespaces) == 1"
                  fieldPath: .namespaces
                  message: an exclusive grant has exactly one namespace
                - rule: "!self.?exclusive.orValue(false) || !has(self.selector)"
                  fieldPath: .exclusive
                  message: a grant with a selector is never exclusive; to reserve a card, name a grant after its PhysicalGPU
              properties:
                namespaces:
                  description: The names of the namespaces that may use the cards, in any form.
                  type: array
                  x-kubernetes-list-type: set
                  minItems: 1
                  maxItems: 256
                  items: {type: string, maxLength: 63, pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?$'}
                exclusive:
                  description: Reserves the card for the one namespace, whatever other grants say.
                  type: boolean
                selector:
                  description: Over the labels of PhysicalGPUs. Empty means all cards.
                  type: object
                  x-kubernetes-map-type: atomic
                  properties:
                    matchLabels:
                      type: object
                      maxProperties: 32
                      additionalProperties: &labelValue
                        type: string
                        maxLength: 63
                        pattern: '^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$'
                      x-kubernetes-validations:
                        - rule: self.all(key, !format.qualifiedName().validate(key).hasValue())
                          message: each key must be a label's name, such as gpu.deckhouse.io/vendor
                    matchExpressions:
                      type: array
                      maxItems: 32
                      items:
                        type: object
                        required: [key, operator]
                        x-kubernetes-validations:
                          - rule: (self.operator in ["In", "NotIn"]) == (has(self.values) && size(self.values) > 0)
                            message: In and NotIn need values; Exists and DoesNotExist take none
                        properties:
                          key:
                            type: string
                            maxLength: 317
                            x-kubernetes-validations:
                              - rule: "!format.qualifiedName().validate(self).hasValue()"
                                message: must be a label's name, such as gpu.deckhouse.io/vendor
                          operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                          values: {type: array, maxItems: 256, items: *labelValue}
            status:
              description: Written by the controller. The nodes do not read it.
              type: object
              properties:
                cards: {type: integer, description: How many PhysicalGPUs the grant covers.}
                conditions:
                  type: array
                  items:
                    type: object
                    required: [type, status, lastTransitionTime]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False"]}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer}
                      lastTransitionTime: {type: string, format: date-time}
